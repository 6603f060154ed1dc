#include "pump/device_copier.h"

#include "caches.h"
#include "fake_torch.h"

using namespace pdkv;

namespace {

constexpr uint64_t kWholeWindow = uint64_t{1} << 31;
constexpr uint64_t kSmallIndex = kLineWords + 100;  // a digest needs about so many

// A cache, with a copier of each kind over one staging area.
struct Device {
  TestCache cache;
  Selection selection;
  Bytes staging, zeroes, piece, scratch, index, host_index, for_conversions;
  uint64_t waits = 0;
  HostCopier host;
  DeviceCopier device;

  Device(const Shape& shape, Dice& dice, uint64_t window)
      : cache(shape, dice),
        selection(random_selection(shape, dice)),
        staging(random_bytes(cache.places_of(selection).size() + 8, dice.any())),
        zeroes(4),
        piece(random_bytes((staging.size() / kLineBytes + 1) * kLineBytes, dice.any())),
        scratch(2 * piece.size()),
        index(8 * kSmallIndex),
        host_index(index.size()),
        for_conversions(shape.lanes > 1 ? cache.map[0].row_bytes() * dice.among({3, 5, 20, 1000})
                                        : 0),
        host(cache.map, address_of(staging.data()), staging.size()),
        device(cache.map, torch(), buffers(), [this] { return wait(); }, window) {}

  Failure wait() {
    ++waits;
    fake_torch::synchronize();
    return {};
  }

  static Torch torch() { return std::get<Torch>(Torch::in("")); }

  static Torch::Tensor flat(Bytes& bytes, uint64_t item) {
    return torch().adopt(fake_torch::handle_for({bytes.data(), item, bytes.size() / item}));
  }

  static DeviceMemory memory(Bytes& bytes) {
    return {address_of(bytes.data()), bytes.size(), flat(bytes, 1), flat(bytes, 4)};
  }

  DeviceBuffers buffers() {
    DeviceBuffers made;
    for (Bytes& each : cache.allocations) made.allocations.push_back(memory(each));
    made.staging = memory(staging);
    made.zeroes = memory(zeroes);
    made.piece = memory(piece);
    made.scratch = memory(scratch);
    made.scratch_longs = flat(scratch, 8);
    made.index = flat(index, 8);
    made.host_index = flat(host_index, 8);
    made.host_bytes = flat(host_index, 1);
    made.host_numbers = {reinterpret_cast<int64_t*>(host_index.data()), kSmallIndex};
    if (!for_conversions.empty()) made.work = memory(for_conversions);
    return made;
  }

  // From the same start, both copiers must leave the same bytes everywhere.
  void compare(const std::function<Failure(CacheCopier&)>& work) {
    const std::vector<Bytes> cache_before = cache.allocations;
    const Bytes staging_before = staging;
    CHECK(!work(host));
    const std::vector<Bytes> cache_after = cache.allocations;
    const Bytes staging_after = staging;
    cache.restore(cache_before);
    std::ranges::copy(staging_before, staging.begin());
    CHECK(!work(device));
    CHECK(fake_torch::stream.empty());
    CHECK(cache.allocations == cache_after && staging == staging_after);
  }

  Failure gather(CacheCopier& copier) { return copier.copy_all(selection, 0, /*gather=*/true); }
};

void equals_the_hosts_copier(uint64_t window) {
  Dice dice(window);
  uint64_t overflows = 0;
  fake_torch::largest_indexed = 0;
  for (int round = 0; round < 400; ++round) {
    Shape shape = Shape::random(dice);
    if (dice.one_in(8)) shape = {4, 60, 8, 2, dice.among({1, 4, 6})};
    Device each(shape, dice, window);
    const Selection& selection = each.selection;
    CHECK(std::get<0>(each.device.digest(selection)) == std::get<0>(each.host.digest(selection)));
    const auto fetched = std::get<0>(each.device.fetch({selection, selection}));
    CHECK(fetched == std::get<0>(each.host.fetch({selection, selection})));
    CHECK(!each.gather(each.host));
    CHECK(std::memcmp(fetched[1].data(), each.staging.data(), fetched[1].size()) == 0);

    const uint64_t grain = Stream::natural_grain(each.cache.map, selection);
    const auto stream = std::get<StreamPtr>(Stream::of(each.cache.map, selection, grain));
    const uint64_t cut = stream->range_end(0, dice.below(stream->bytes()));
    const uint64_t begin = cut < stream->bytes() ? cut : 0, offset = dice.among({0, 0, 3, 8});
    for (const bool gather : {false, true}) {
      each.compare([&](CacheCopier& copier) {
        return copier.copy({stream, begin, stream->bytes(), offset, gather});
      });
      each.compare([&](CacheCopier& copier) { return copier.copy_all(selection, 1, gather); });
    }
    each.waits = 0;
    each.compare([&](CacheCopier& copier) { return each.gather(copier); });
    overflows += each.waits > 1;
    each.compare([&](CacheCopier& copier) { return copier.zero({selection}); });
    CHECK(each.zeroes == Bytes(4));
  }
  CHECK(overflows > 0 && fake_torch::reorderings > 0);
  CHECK(fake_torch::largest_indexed <= window);
  CHECK(fake_torch::handles.empty());
}

void a_gather_gives_zeroes_for_blank_rows(uint64_t window) {
  Dice dice(window);
  uint64_t with_blanks = 0;
  fake_torch::largest_indexed = 0;
  for (int round = 0; round < 400; ++round) {
    Device each(Shape::random(dice), dice, window);
    Selection& selection = each.selection;
    const uint64_t grain = Stream::natural_grain(each.cache.map, selection);
    selection.blank = dice.below(grain);
    with_blanks += selection.blank > 0;
    Bytes right;
    for (const Cut& cut : selection.cuts) {
      const TensorPlace& tensor = each.cache.map[cut.tensor];
      Selection rows = selection;
      rows.cuts = {cut};
      rows.count -= selection.blank;
      std::ranges::copy(each.cache.stream_of(rows), std::back_inserter(right));
      right.resize(right.size() + selection.blank * cut.heads * tensor.lanes * tensor.width);
    }

    const auto stream = std::get<StreamPtr>(Stream::of(each.cache.map, selection, grain));
    for (uint64_t begin = 0; begin < stream->bytes();) {
      const uint64_t end = stream->range_end(begin, dice.below(stream->bytes()));
      each.compare([&](CacheCopier& copier) { return copier.copy({stream, begin, end, 3, true}); });
      CHECK(std::equal(right.data() + begin, right.data() + end, each.staging.data() + 3));
      begin = end;
    }
  }
  CHECK(with_blanks > 50 && fake_torch::largest_indexed <= window);
}

void only_a_lack_of_memory_may_be_tried_again(const char* message, int code) {
  Dice dice(1);
  for (int round = 0; round < 100; ++round) {
    Device each({4, 60, 8, 2, 6}, dice, dice.among({256, kWholeWindow}));
    const uint64_t before = fake_torch::launches;
    fake_torch::drops_after_failure = false;
    CHECK(!each.gather(each.device));
    const uint64_t launches = fake_torch::launches - before;
    fake_torch::failing_launch = fake_torch::launches + dice.between(1, launches);
    fake_torch::failure = message;
    fake_torch::drops_after_failure = code == EIO;
    CHECK(each.gather(each.device).value().code == code);
    CHECK(fake_torch::stream.empty());
    std::ranges::fill(each.staging, std::byte{0xEE});
    if (code == ENOMEM) {
      each.compare([&](CacheCopier& copier) { return each.gather(copier); });
    } else {
      CHECK(each.gather(each.device) && each.device.zero({each.selection}));
      CHECK(std::holds_alternative<Error>(each.device.digest(each.selection)));
    }
  }
  CHECK(fake_torch::handles.empty());
}

}  // namespace

int main() {
  RUN(equals_the_hosts_copier(kWholeWindow));
  RUN(equals_the_hosts_copier(/*window=*/1000));
  RUN(equals_the_hosts_copier(/*window=*/64));
  RUN(a_gather_gives_zeroes_for_blank_rows(kWholeWindow));
  RUN(a_gather_gives_zeroes_for_blank_rows(/*window=*/64));
  RUN(only_a_lack_of_memory_may_be_tried_again("NPU out of memory", ENOMEM));
  RUN(only_a_lack_of_memory_may_be_tried_again("the launch failed", EIO));
  RUN(only_a_lack_of_memory_may_be_tried_again(/*message=*/nullptr, ENOMEM));
  RUN(only_a_lack_of_memory_may_be_tried_again(/*message=*/nullptr, EIO));
}
