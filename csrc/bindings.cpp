// pdkv._native: converts arguments, lets go of the GIL and turns errors into exceptions.
// pdkv/_native.pyi documents the calls.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "kernels/blocks.h"
#include "kernels/copy.h"
#include "python.h"
#include "sim/server.h"
#include "sim/shared_memory.h"
#include "sim/transport.h"

using namespace nanobind::literals;
using namespace pdkv;
using namespace pdkv::sim;

namespace {

void require(bool holds, const char* message) {
  if (!holds) throw nb::value_error(message);
}

// Python keeps its own descriptor.
Fd duplicate(int fd) {
  Fd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) raise(last_error("duplicating a descriptor"));
  return copy;
}

Clock::duration duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// A transport that can be closed before Python collects it.
struct Route {
  std::shared_ptr<Transport> transport;
};

// The system calls of pdkv/driver/loop.py. Unlike Python's own, they keep the GIL.
void bind_driver(nb::module_& m) {
  m.def("ring", [](int eventfd) { eventfd_write(eventfd, 1); });
  m.def("post", [](nb::handle inbox, nb::handle work, int eventfd) {
    inbox.attr("append")(work);
    if (nb::len(inbox) == 1) eventfd_write(eventfd, 1);
  });
  m.def("make_timer", [] {
    const int fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (fd < 0) raise(last_error("making a timer"));
    return fd;
  });
  m.def("set_timer", [](int fd, u64 nanoseconds) {
    const itimerspec when{{}, {time_t(nanoseconds / 1000000000), long(nanoseconds % 1000000000)}};
    if (timerfd_settime(fd, 0, &when, nullptr) < 0) raise(last_error("setting a timer"));
  });
}

void bind_memory(nb::module_& m) {
  m.def(
      "allocate_shared",
      [](u64 nbytes, bool populate) {
        using Owner = std::shared_ptr<SharedMemory>;
        Owner memory =
            unwrap(without_gil([&] { return SharedMemory::allocate(nbytes, populate); }));
        nb::capsule owner(new Owner(memory),
                          [](void* p) noexcept { delete static_cast<Owner*>(p); });
        return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(pointer(memory->address()), {nbytes},
                                                            owner);
      },
      "nbytes"_a, "populate"_a);
  m.def("find_shared", [](u64 address, u64 size) -> std::optional<std::tuple<int, u64, u64>> {
    const auto memory = SharedMemory::find(address, size);
    if (!memory) return {};
    return std::tuple(duplicate(memory->fd()).release(), memory->address(), memory->size());
  });
  m.def("is_mapped", is_mapped);
  m.def(
      "mark_blocks",
      [](nb::bytearray marks, const std::vector<int64_t>& blocks, bool value) {
        return mark_blocks({static_cast<uint8_t*>(marks.data()), marks.size()}, blocks, value);
      },
      "marks"_a, "blocks"_a.noconvert(), "value"_a);
  m.def("copy_kernel", [] { return kernels().front().name; });
  m.def("sort_pairs", [](std::vector<int64_t> src, std::vector<int64_t> dst) {
    require(src.size() == dst.size(), "the lists of blocks differ in length");
    const uint64_t runs = sort_pairs(src, dst);
    return std::tuple(std::move(src), std::move(dst), runs);
  });
  m.def(
      "memcpy_blocks",
      [](const Words& sources, const Words& destinations, const Words& page_bytes,
         const Words& src_blocks, const Words& dst_blocks) {
        require(sources.size() == destinations.size() && sources.size() == page_bytes.size() &&
                    src_blocks.size() == dst_blocks.size(),
                "the lists of tensors, or of blocks, differ in length");
        WithoutGil released;
        memcpy_blocks(sources, destinations, page_bytes, src_blocks, dst_blocks);
      },
      "sources"_a, "destinations"_a, "page_bytes"_a, "src_blocks"_a, "dst_blocks"_a);
}

void bind_plans(nb::module_& m) {
  nb::class_<Tensors>(m, "Tensors").def(nb::init<Words, u64>());
  nb::class_<Plan>(m, "Plan")
      .def_prop_ro("nbytes", &Plan::bytes)
      .def_prop_ro("reads", &Plan::reads)
      .def("run_sizes",
           [](const Plan& plan) {
             Words sizes;
             for (const Region& run : plan.source.runs()) sizes.push_back(run.size);
             return sizes;
           })
      .def("fill", &Plan::fill, nb::call_guard<WithoutGil>());
  m.def(
      "plan_blocks",
      [](const Tensors& from, Pair src, const Tensors& to, Pair dst, const Words& src_blocks,
         const Words& dst_blocks, u64 block_bytes) {
        return unwrap(Plan::of_blocks({from, src.first, src.second}, {to, dst.first, dst.second},
                                      src_blocks, dst_blocks, block_bytes));
      },
      "source"_a, "src_tensors"_a, "destination"_a, "dst_tensors"_a, "src_blocks"_a.noconvert(),
      "dst_blocks"_a.noconvert(), "block_bytes"_a);
  m.def("plan_bytes", [](const Tensors& from, Pair src, const Tensors& to, Pair dst, u64 src_offset,
                         u64 dst_offset, u64 size) {
    return unwrap(Plan::of_bytes({from, src.first, src.second}, {to, dst.first, dst.second},
                                 src_offset, dst_offset, size));
  });
}

void bind_transports(nb::module_& m) {
  nb::class_<Route>(m, "Route")
      .def("read",
           [](const Route& route, const Plan& plan, u64 begin, u64 end, double timeout,
              double at_least) {
             const auto transport = route.transport;
             if (!transport) raise({ENOTCONN, "the link is closed"});
             check(without_gil([&] {
               return paced_read(*transport, plan, {begin, end}, duration(timeout),
                                 duration(at_least));
             }));
           })
      .def("close", [](Route& route) {
        without_gil([transport = std::move(route.transport)]() mutable { transport.reset(); });
      });
  m.def("open_shm", [](const std::vector<std::tuple<int, u64, u64>>& files, int lifeline) {
    std::vector<SharedFile> shared;
    for (const auto& [fd, address, size] : files) shared.push_back({fd, {address, size}});
    return Route{unwrap(open_shm(shared, duplicate(lifeline)))};
  });
  m.def("open_cma", [](pid_t pid, u64 probe, int lifeline) {
    return Route{unwrap(open_cma(pid, probe, duplicate(lifeline)))};
  });
  m.def("open_tcp", [](std::pair<int, int> sockets) {
    return Route{open_tcp(duplicate(sockets.first), duplicate(sockets.second))};
  });
  nb::class_<Server>(m, "Server")
      .def(nb::init<>())
      .def("expose",
           [](Server& server, const std::vector<Pair>& spans) {
             std::vector<Region> regions;
             for (const auto& [address, size] : spans) regions.push_back({address, size});
             server.expose(std::move(regions));
           })
      .def("serve", [](Server& server, int socket) { check(server.serve(duplicate(socket))); })
      .def("stop", &Server::stop, nb::call_guard<WithoutGil>());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a daemon thread may rightly hold a link at exit
  bind_driver(m);
  bind_memory(m);
  bind_copiers(m);
  bind_sockets(m);
  bind_halves(m);
  bind_plans(m);
  bind_transports(m);
}
