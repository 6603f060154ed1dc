// What the bindings of the pump, its copiers and its sockets share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "driver/sockets.h"
#include "pump/copier.h"
#include "pump/copy_thread.h"
#include "python.h"

namespace pdkv {

// These are shared with threads that never take the GIL, so Python holds them through a pointer.
struct CopierHandle {
  std::shared_ptr<CacheCopier> copier;
  std::shared_ptr<CopyThread> thread{};

  // Runs `work(copier)` without the GIL: on the copier's thread if it has one, or else on this one.
  template <class Work>
  auto run(Work work) const {
    if (!copier) raise(CopyThread::closed());
    // Both pointers are copied, since another thread may close the handle once the GIL is released.
    const auto task = [work = std::move(work), kept = copier] { return work(*kept); };
    const std::shared_ptr<CopyThread> runner = thread;
    WithoutGil released;
    return runner ? runner->run(task) : task();
  }
};

struct SocketsHandle {
  std::shared_ptr<Sockets> sockets;
};

inline Selection selection_of(nb::handle given) {
  Selection selection;
  for (const nb::handle cut : given.attr("cuts")) {
    const auto field = [&](Py_ssize_t at) {
      return nb::cast<uint32_t>(nb::handle(PyTuple_GetItem(cut.ptr(), at)));
    };
    const bool quantised = PyTuple_GetItem(cut.ptr(), 3) == Py_True;
    selection.cuts.push_back({field(0), field(1), field(2), quantised});
  }
  selection.blocks = nb::cast<Words>(given.attr("blocks"));
  selection.first = nb::cast<u64>(given.attr("first"));
  selection.count = nb::cast<u64>(given.attr("count"));
  selection.piece = nb::cast<u64>(given.attr("piece"));
  selection.blank = nb::cast<u64>(given.attr("blank"));
  return selection;
}

inline nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

inline std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline nb::list frames_of(const std::vector<Frame>& frames) {
  nb::list found;
  for (const Frame& each : frames) {
    found.append(nb::make_tuple(bytes_of(each.peer), bytes_of(each.bytes)));
  }
  return found;
}

}  // namespace pdkv
