// Functions of a library that Python has loaded, and that pdkv is not built against.
#pragma once

#include <dlfcn.h>

namespace pdkv {

class Symbols {
 public:
  // Looks in the shared object at `path`, and in those that it links.
  explicit Symbols(const char* path) : library_(dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) {}

  template <class Function>
  bool find(const char* name, Function& function) const {
    function = library_ ? reinterpret_cast<Function>(dlsym(library_, name)) : nullptr;
    return function != nullptr;
  }

 private:
  void* library_;  // never closed, since its functions stay in use
};

}  // namespace pdkv
