// The few operators that the device's copier needs, through torch's stable C interface.
//
// That interface needs neither torch at build time nor the GIL, and reaches a CPU's operators and
// an NPU's alike. It runs them on the calling thread's current device and stream.
#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

#include "kernels/system.h"

namespace pdkv {

// A contiguous view of a flat tensor, from `offset` elements on, as [rows, columns]. If `columns`
// is 0 it is a vector, and if `rows` is 0 too it is a scalar.
struct View {
  void* base = nullptr;
  uint64_t offset = 0, rows = 0, columns = 0;
};

// Any view of a flat tensor. The offset and the strides are in elements.
struct Strided {
  void* base = nullptr;
  uint64_t offset = 0;
  std::vector<int64_t> sizes{}, strides{};

  static Strided dense(void* base, uint64_t offset, std::vector<int64_t> sizes);
};

class Torch {
 public:
  // Owns one reference to a tensor.
  using Tensor = std::shared_ptr<void>;

  // The code of a failure whose cause torch does not tell, as before 2.13.
  static constexpr int kUnexplained = ENODATA;

  // Finds the functions in a shared object that is already loaded, or in those that it links.
  static Result<Torch> in(const char* path);

  // Takes over a handle that torch has made.
  Tensor adopt(void* handle) const { return Tensor(handle, delete_tensor_); }

  // After one operator has failed, the others do nothing until `take_failure`.
  void index_select(View table, View index, View out);
  void index_put(View table, View index, View values);
  void copy(View to, View from);  // it does not wait for the device
  void zero(View view);
  void multiply(View view, View factors);
  void sum_rows(View view, View out);

  // For conversions. A copy between two dtypes converts each value.
  void copy(const Strided& to, const Strided& from);
  void multiply(const Strided& view, const Strided& factors, const Strided& out);
  Tensor add(const Strided& view, const Strided& terms);  // a new, contiguous tensor
  void round(const Strided& view);
  void clamp(const Strided& view, View least, View most);

  Failure take_failure() { return std::exchange(failure_, std::nullopt); }

 private:
  // An argument as the dispatcher takes it. It owns what it points to until it is passed.
  using Value = uint64_t;

  Value tensor(View view);
  Value tensor(const Strided& view);
  Value list_of(Value item);
  void run(const char* name, const char* overload, std::initializer_list<Value> arguments);
  void check(int32_t code, const char* doing);

  int32_t (*dispatch_)(const char*, const char*, Value*, uint64_t) = nullptr;
  int32_t (*reinterpret_)(void*, int64_t, const int64_t*, const int64_t*, int64_t,
                          void**) = nullptr;
  int32_t (*subtract_)(void*, void*, double, void**) = nullptr;
  int32_t (*delete_tensor_)(void*) = nullptr;
  int32_t (*new_list_)(size_t, void**) = nullptr;
  int32_t (*push_back_)(void*, Value) = nullptr;
  const char* (*last_message_)() = nullptr;  // only from torch 2.13 on
  Failure failure_;
};

}  // namespace pdkv
