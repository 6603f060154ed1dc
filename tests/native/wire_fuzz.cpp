// What must hold for any bytes that a reader sends. wire_test.cpp drives this from a seed. For a
// coverage-guided run, put a valid request (see wire.h) in a directory CORPUS, and then:
//   clang++ -std=c++20 -O1 -fsanitize=fuzzer,address,undefined -Icsrc csrc/sim/{wire,plan}.cpp
//     tests/native/wire_fuzz.cpp -o build/wire_fuzz && build/wire_fuzz CORPUS
#include "check.h"
#include "sim/wire.h"

using namespace pdkv;
using namespace pdkv::sim;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static constexpr Region kRegistered[] = {{0x1000, 0x1000}, {0x2000, 0x800}, {0x10000, 0x10000}};
  const auto bytes = std::as_bytes(std::span(data, size));
  CHECK(wire::request_size(bytes).value_or(0) <= 2 * kMiB);
  const auto request = wire::parse(bytes);
  if (!request) return 0;
  CHECK(std::ranges::equal(wire::encode(request->source, request->range), bytes));
  CHECK(request->range.begin < request->range.end);
  CHECK(request->range.end <= request->source.bytes());
  if (!wire::is_inside(request->source, kRegistered)) return 0;
  uint64_t served = 0;
  for (Cursor cursor(request->source, request->range); !cursor.done();) {
    const Region piece = cursor.next();
    CHECK(piece.size > 0 && piece.start + piece.size > piece.start);
    CHECK(std::ranges::any_of(kRegistered, [&](const Region& region) {
      return region.start <= piece.start && piece.start + piece.size <= region.start + region.size;
    }));
    served += piece.size;
  }
  CHECK(served == request->range.size());
  return 0;
}
