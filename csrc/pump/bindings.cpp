// The pump's two halves in pdkv._native. pdkv/_native.pyi documents the calls.
#include "pump/handles.h"
#include "pump/rank.h"
#include "pump/reader.h"
#include "pump/running.h"

using namespace nanobind::literals;

namespace pdkv {
namespace {

// A half in a real agent.
template <class Half>
struct Driven {
  std::shared_ptr<Running<Half>> running;

  auto with(auto change) const { return running->with(change); }
};

// A half that the seeded simulation drives step by step, on a simulated clock.
template <class Half>
struct Stepped {
  Half half;
  std::shared_ptr<CacheCopier> copier;
  Seconds now = 0;
  std::optional<Copy> copy{};

  auto with(auto change) { return change(half, now); }
};

// A peer's message need not be valid UTF-8.
nb::object text_of(const std::string& bytes) {
  const auto size = static_cast<Py_ssize_t>(bytes.size());
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), size, "replace"));
}

template <class Pump>
void bind_either_half(nb::class_<Pump>& type) {
  type.def("staging_used",
           [](Pump& self) {
             return self.with([](auto& half, Seconds) { return half.area().used(); });
           })
      .def("fault", [](Pump& self) -> nb::object {
        const auto fault = self.with([](auto& half, Seconds) { return half.fault(); });
        return fault ? text_of(fault->message) : nb::none();
      });
}

template <class Pump>
nb::class_<Pump> bind_rank(nb::module_& m, const char* name) {
  nb::class_<Pump> type(m, name);
  bind_either_half(type);
  type.def("forget",
           [](Pump& self, u64 reader) {
             self.with([&](RankPump& half, Seconds) { half.forget(reader); });
           })
      .def("retire", [](Pump& self) { self.with([](RankPump& half, Seconds) { half.retire(); }); })
      .def("running", [](Pump& self) {
        return self.with([](RankPump& half, Seconds now) { return half.running(now); });
      });
  return type;
}

template <class Pump>
nb::class_<Pump> bind_reader(nb::module_& m, const char* name) {
  nb::class_<Pump> type(m, name);
  bind_either_half(type);
  type.def(
          "open_link",
          [](Pump& self, u64 link, u64 cluster, const std::string& address, u64 staging_bytes,
             u64 cell_bytes, u64 siblings) {
            self.with([&](ReaderPump& half, Seconds) {
              half.open_link(link, {cluster, address, staging_bytes, cell_bytes, siblings});
            });
          },
          "link"_a, nb::kw_only(), "cluster"_a, "address"_a, "staging_bytes"_a, "cell_bytes"_a,
          "siblings"_a)
      .def("close_link",
           [](Pump& self, u64 link) {
             self.with([&](ReaderPump& half, Seconds now) { half.close_link(link, now); });
           })
      .def("resume_link",
           [](Pump& self, u64 link) {
             self.with([&](ReaderPump& half, Seconds) { half.resume_link(link); });
           })
      .def("forget_link",
           [](Pump& self, u64 link) {
             self.with([&](ReaderPump& half, Seconds) { half.forget_link(link); });
           })
      .def("start_direct",
           [](Pump& self, u64 link, u64 wave, u64 bytes, u64 shape, u64 call_bytes, bool overlaps) {
             self.with([&](ReaderPump& half, Seconds now) {
               half.start_direct(link, wave, bytes, shape, call_bytes, overlaps, now);
             });
           })
      .def("start_staged",
           [](Pump& self, u64 link, u64 wave, nb::handle theirs, nb::handle mine, u64 range_bytes,
              bool overlaps) {
             Selection there = selection_of(theirs), here = selection_of(mine);
             self.with([&](ReaderPump& half, Seconds now) {
               half.start_staged(link, wave, std::move(there), std::move(here), range_bytes,
                                 overlaps, now);
             });
           })
      .def("stop",
           [](Pump& self, u64 link, u64 wave) {
             self.with([&](ReaderPump& half, Seconds now) { half.stop(link, wave, now); });
           })
      .def("take_ends",
           [](Pump& self) {
             return self.with([](ReaderPump& half, Seconds) { return half.take_ends(); });
           })
      .def("has_ends",
           [](Pump& self) {
             return self.with([](ReaderPump& half, Seconds) { return half.has_ends(); });
           })
      .def("can_read",
           [](Pump& self) {
             return self.with([](ReaderPump& half, Seconds now) { return half.can_read(now); });
           })
      .def("touched",
           [](Pump& self, u64 link, u64 wave) {
             return self.with([&](ReaderPump& half, Seconds) { return half.touched(link, wave); });
           })
      .def("room",
           [](Pump& self, const std::vector<u64>& links) {
             return self.with([&](ReaderPump& half, Seconds now) { return half.room(links, now); });
           })
      .def("running", [](Pump& self) {
        return self.with([](ReaderPump& half, Seconds now) { return half.running(now); });
      });
  return type;
}

template <class Half>
void bind_driven(nb::class_<Driven<Half>>& type, Sockets::Side side) {
  type.def("attach",
           [side](Driven<Half>& self, const SocketsHandle& given) {
             self.running->attach(given.sockets, side);
           })
      .def("close", [](Driven<Half>& self) { self.running->close(); });
}

template <class Half>
void bind_stepped(nb::class_<Stepped<Half>>& type) {
  using Self = Stepped<Half>&;
  type.def_rw("now", &Stepped<Half>::now)
      .def_prop_ro("active", [](Self self) { return self.half.active(); })
      .def("tick", [](Self self) { self.half.tick(self.now); })
      .def("receive",
           [](Self self, const nb::bytes& peer, const nb::bytes& frame) {
             self.half.receive({string_of(peer), string_of(frame)}, self.now);
           })
      .def("take_frames", [](Self self) { return frames_of(self.half.take_frames()); })
      .def("lent",
           [](Self self) {
             const auto& lent = self.half.area().lent();
             return std::vector<Pair>(lent.begin(), lent.end());
           })
      .def("take_copy",
           [](Self self) -> std::optional<Words> {
             const std::optional<Copy> copy = self.half.take_copy(self.now);
             if (!copy) return {};
             self.copy = copy;
             return copy->stream->selection().blocks;
           })
      .def("run_copy", [](Self self) { check(self.copier->copy(self.copy.value())); })
      .def("finish_copy", [](Self self, int code) {
        self.half.finish_copy(code ? Failure(Error{code, "injected"}) : Failure(), self.now);
      });
}

}  // namespace

void bind_halves(nb::module_& m) {
  nb::class_<Read>(m, "Read")
      .def_ro("call", &Read::call)
      .def_ro("cluster", &Read::cluster)
      .def_ro("waves", &Read::waves)
      .def_ro("there", &Read::there)
      .def_ro("here", &Read::here)
      .def_ro("units", &Read::units)
      .def_ro("unit", &Read::unit);
  nb::class_<WaveEnd>(m, "WaveEnd")
      .def_ro("wave", &WaveEnd::wave)
      .def_prop_ro("code", [](const WaveEnd& end) { return end.outcome.code; })
      .def_prop_ro("message", [](const WaveEnd& end) { return text_of(end.outcome.message); })
      .def_ro("call_failed", &WaveEnd::call_failed)
      .def_ro("unsettled", &WaveEnd::unsettled)
      .def_ro("touched", &WaveEnd::touched)
      .def_ro("calls", &WaveEnd::calls)
      .def_ro("nbytes", &WaveEnd::bytes)
      .def_ro("queued", &WaveEnd::queued)
      .def_ro("staging", &WaveEnd::staging)
      .def_ro("timed_bytes", &WaveEnd::timed_bytes)
      .def_ro("timed_seconds", &WaveEnd::timed_seconds)
      .def_ro("link_seconds", &WaveEnd::link_seconds);
  nb::class_<Work>(m, "Work")
      .def_ro("number", &Work::number)
      .def_ro("link", &Work::link)
      .def_ro("copy", &Work::copy)
      .def_ro("seconds", &Work::seconds)
      .def_ro("first_read", &Work::first_read);

  const auto rank_half = [](const CopierHandle& given, u64 cluster, Pair area) {
    return RankPump(cluster, given.copier->cache(), Area(area.first, area.second));
  };
  auto rank = bind_rank<Driven<RankPump>>(m, "RankPump");
  bind_driven(rank, Sockets::kServer);
  rank.def(nb::new_([=](const CopierHandle& given, u64 cluster, Pair area) {
    return Driven<RankPump>{std::make_shared<Running<RankPump>>(rank_half(given, cluster, area),
                                                                given.copier, given.thread)};
  }));
  auto stepped_rank = bind_rank<Stepped<RankPump>>(m, "SteppedRankPump");
  bind_stepped(stepped_rank);
  stepped_rank.def(nb::new_([=](const CopierHandle& given, u64 cluster, Pair area) {
    return Stepped<RankPump>{rank_half(given, cluster, area), given.copier};
  }));

  const auto reader_half = [](const CopierHandle& given, u64 cluster, Pair area, Seconds timeout,
                              u64 most_links) {
    return ReaderPump(cluster, given.copier->cache(), Area(area.first, area.second), timeout,
                      most_links);
  };
  auto reader = bind_reader<Driven<ReaderPump>>(m, "ReaderPump");
  bind_driven(reader, Sockets::kClient);
  reader
      .def(nb::new_([=](const CopierHandle& given, u64 cluster, Pair area, Seconds timeout,
                        u64 most_links) {
        return Driven<ReaderPump>{std::make_shared<Running<ReaderPump>>(
            reader_half(given, cluster, area, timeout, most_links), given.copier, given.thread)};
      }))
      .def("take_read",
           [](Driven<ReaderPump>& self) {
             auto read =
                 self.with([](ReaderPump& half, Seconds now) { return half.take_read(now); });
             self.running->pass_on_news();
             return read;
           })
      .def("finish_read",
           [](Driven<ReaderPump>& self, u64 call, int64_t code, nb::bytes message, bool unsettled) {
             auto read = self.with([&](ReaderPump& half, Seconds now) {
               half.finish_read(call, {code, string_of(message)}, unsettled, now);
               return half.take_read(now);
             });
             if (read) self.running->pass_on_news();
             return read;
           });
  using SteppedReader = Stepped<ReaderPump>;
  auto stepped_reader = bind_reader<SteppedReader>(m, "SteppedReaderPump");
  bind_stepped(stepped_reader);
  stepped_reader
      .def(nb::new_([=](const CopierHandle& given, u64 cluster, Pair area, Seconds timeout,
                        u64 most_links) {
        return SteppedReader{reader_half(given, cluster, area, timeout, most_links), given.copier};
      }))
      .def("take_read", [](SteppedReader& self) { return self.half.take_read(self.now); })
      .def("finish_read",
           [](SteppedReader& self, u64 call, int64_t code, nb::bytes message, bool unsettled) {
             self.half.finish_read(call, {code, string_of(message)}, unsettled, self.now);
           });
}

}  // namespace pdkv
