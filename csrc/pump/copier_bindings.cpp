// The copiers in pdkv._native. pdkv/_native.pyi documents the calls.
#include "pump/device_copier.h"
#include "pump/handles.h"

using namespace nanobind::literals;

namespace pdkv {
namespace {

using QuantiserFields = std::tuple<uint8_t, uint8_t, u64, u64>;
using PlaceFields =
    std::tuple<u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, std::optional<QuantiserFields>>;
using MemoryFields = std::tuple<u64, u64, nb::capsule, std::optional<nb::capsule>>;
using FloatFields = std::tuple<nb::capsule, nb::capsule, nb::capsule>;

const float* floats_at(u64 address) { return reinterpret_cast<const float*>(address); }

Quantiser quantiser_of(const QuantiserFields& fields) {
  const auto [values, arithmetic, multipliers, offsets] = fields;
  return {Float{values}, Float{arithmetic}, floats_at(multipliers), floats_at(offsets)};
}

CacheMap cache_of(const std::vector<PlaceFields>& fields) {
  CacheMap cache;
  for (const auto& [allocation, address, entry_stride, row_stride, head_stride, entries, rows,
                    heads, width, lanes, quantiser] : fields) {
    cache.push_back({allocation, address, entry_stride, row_stride, head_stride, entries, rows,
                     heads, width, lanes, quantiser ? quantiser_of(*quantiser) : Quantiser()});
  }
  return cache;
}

std::vector<Selection> selections_of(nb::iterable given) {
  std::vector<Selection> selections;
  for (const nb::handle each : given) selections.push_back(selection_of(each));
  return selections;
}

CopierHandle device_copier(const char* path, const std::vector<PlaceFields>& cache,
                           const std::vector<MemoryFields>& allocations,
                           const MemoryFields& staging, const MemoryFields& zeroes,
                           const MemoryFields& piece, const MemoryFields& scratch,
                           nb::capsule scratch_longs, nb::capsule index, nb::capsule host_index,
                           nb::capsule host_bytes, Pair host_numbers,
                           const std::optional<MemoryFields>& work,
                           const std::vector<FloatFields>& floats, u64 host_table, Pair stream_wait,
                           u64 window) {
  Torch torch = unwrap(Torch::in(path));
  const auto memory = [&](const MemoryFields& fields) {
    const auto& [address, size, bytes, words] = fields;
    return DeviceMemory{address, size, torch.adopt(bytes.data()),
                        words ? torch.adopt(words->data()) : nullptr};
  };
  DeviceBuffers buffers{{},
                        memory(staging),
                        memory(zeroes),
                        memory(piece),
                        memory(scratch),
                        torch.adopt(scratch_longs.data()),
                        torch.adopt(index.data()),
                        torch.adopt(host_index.data()),
                        torch.adopt(host_bytes.data()),
                        {reinterpret_cast<int64_t*>(host_numbers.first), host_numbers.second},
                        work ? memory(*work) : DeviceMemory(),
                        {},
                        floats_at(host_table)};
  for (size_t type = 0; type < floats.size(); ++type) {
    const auto& [as_floats, table, limits] = floats[type];
    buffers.floats.at(type) = {torch.adopt(as_floats.data()), torch.adopt(table.data()),
                               torch.adopt(limits.data())};
  }
  for (const MemoryFields& each : allocations) buffers.allocations.push_back(memory(each));
  const auto wait = [function = reinterpret_cast<int (*)(void*)>(stream_wait.first),
                     stream = pointer(stream_wait.second)]() -> Failure {
    const int code = function ? function(stream) : 0;
    if (code == 0) return {};
    return Error{EIO, "waiting for the stream failed with code " + std::to_string(code)};
  };
  return {std::make_shared<DeviceCopier>(cache_of(cache), torch, std::move(buffers), wait, window)};
}

}  // namespace

void bind_copiers(nb::module_& m) {
  nb::class_<CopierHandle>(m, "Copier")
      .def(
          "copy",
          [](const CopierHandle& self, nb::handle given, u64 offset, bool gather) {
            check(self.run([=, selection = selection_of(given)](CacheCopier& copier) {
              return copier.copy_all(selection, offset, gather);
            }));
          },
          "selection"_a, "offset"_a, nb::kw_only(), "gather"_a)
      .def("zero",
           [](const CopierHandle& self, nb::iterable given) {
             check(self.run([selections = selections_of(given)](CacheCopier& copier) {
               return copier.zero(selections);
             }));
           })
      .def("fetch",
           [](const CopierHandle& self, nb::iterable given) {
             const std::vector<std::string> fetched =
                 unwrap(self.run([selections = selections_of(given)](CacheCopier& copier) {
                   return copier.fetch(selections);
                 }));
             nb::list list;
             for (const std::string& each : fetched)
               list.append(nb::bytes(each.data(), each.size()));
             return list;
           })
      .def("digest",
           [](const CopierHandle& self, nb::handle given) {
             const Words numbers =
                 unwrap(self.run([selection = selection_of(given)](CacheCopier& copier) {
                   return copier.digest(selection);
                 }));
             return nb::bytes(numbers.data(), numbers.size() * sizeof(u64));
           })
      .def("use_thread", [](CopierHandle& self) { self.thread = std::make_shared<CopyThread>(); })
      .def("serve",
           [](const CopierHandle& self) {
             without_gil([thread = self.thread] { thread->serve(); });
           })
      .def("close", [](CopierHandle& self) {
        if (self.thread) self.thread->close();
        self.copier.reset();
      });
  m.def("host_copier", [](const std::vector<PlaceFields>& cache, u64 staging, u64 staging_bytes) {
    return CopierHandle{std::make_shared<HostCopier>(cache_of(cache), staging, staging_bytes)};
  });
  m.def("digest_piece_bytes", [](const std::vector<PlaceFields>& cache) {
    return CacheCopier::piece_bytes(cache_of(cache));
  });
  m.def("device_copier", device_copier, nb::kw_only(), "path"_a, "cache"_a, "allocations"_a,
        "staging"_a, "zeroes"_a, "piece"_a, "scratch"_a, "scratch_longs"_a, "index"_a,
        "host_index"_a, "host_bytes"_a, "host_numbers"_a, "work"_a, "floats"_a, "host_table"_a,
        "stream_wait"_a, "window"_a);
}

}  // namespace pdkv
