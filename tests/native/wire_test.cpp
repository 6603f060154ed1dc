// Fuzzes the parser of read requests. Usage: wire_test [SEED [ROUNDS]]
#include "sim/wire.h"

#include <cstring>

#include "check.h"

using namespace pdkv;
using namespace pdkv::sim;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace {

constexpr Region kRegion{0x10000, 0x10000};  // one of those in wire_fuzz.cpp

Bytes good_request(std::mt19937_64& random) {
  std::vector<uint64_t> bases(1 + random() % 4);
  for (uint64_t& base : bases) base = kRegion.start + random() % 0x8000;
  std::vector<Region> runs(1 + random() % 4);
  for (Region& run : runs) run = {random() % 0x4000, 1 + random() % 0x4000};
  const Extents source(bases, runs);
  const uint64_t begin = random() % source.bytes();
  return wire::encode(source, {begin, begin + 1 + random() % (source.bytes() - begin)});
}

void damage(Bytes& bytes, std::mt19937_64& random) {
  if (bytes.size() < 8 || random() % 8 == 0) return bytes.resize(random() % (bytes.size() + 32));
  std::byte* at = &bytes[random() % (bytes.size() / 8) * 8];
  uint64_t word;
  std::memcpy(&word, at, 8);
  const uint64_t bit = uint64_t{1} << random() % 64;
  const uint64_t choices[] = {
      0, word + 1, word - 1, word ^ bit, bit, bit - 1, -word, -(random() % 0x20000), random()};
  std::memcpy(at, &choices[random() % std::size(choices)], 8);
}

void no_damaged_request_reaches_outside_registered_memory(uint64_t seed, uint64_t rounds) {
  std::mt19937_64 random(seed);
  uint64_t malformed = 0, outside = 0, served = 0;
  for (uint64_t round = 0; round < rounds; ++round) {
    Bytes bytes = good_request(random);
    CHECK(wire::is_inside(wire::parse(bytes).value().source, {&kRegion, 1}));
    for (uint64_t times = 1 + random() % 3; times > 0; --times) damage(bytes, random);
    const Bytes exact = bytes;  // no spare capacity, so ASan sees any read past the end
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(exact.data()), exact.size());
    const auto request = wire::parse(exact);
    ++(!request ? malformed : wire::is_inside(request->source, {&kRegion, 1}) ? served : outside);
  }
  std::printf("%lu malformed, %lu outside, %lu served\n", malformed, outside, served);
  CHECK(std::min({malformed, outside, served}) > rounds / 50);
}

void a_request_may_be_as_large_as_the_librarys_and_no_larger() {
  const auto parses = [](size_t tensors, size_t runs) {
    const Extents source(std::vector<uint64_t>(tensors, 1), std::vector(runs, Region{0, 1}));
    return wire::parse(wire::encode(source, {0, 1})).has_value();
  };
  CHECK(parses(2, (kMostEntries - 2) / 2));
  CHECK(!parses(3, (kMostEntries - 2) / 2));
}

}  // namespace

int main(int argc, char** argv) {
  const uint64_t seed = argc > 1 ? std::strtoull(argv[1], nullptr, 10) : 1;
  const uint64_t rounds = argc > 2 ? std::strtoull(argv[2], nullptr, 10) : 100'000;
  RUN(no_damaged_request_reaches_outside_registered_memory(seed, rounds));
  RUN(a_request_may_be_as_large_as_the_librarys_and_no_larger());
}
