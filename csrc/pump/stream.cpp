#include "pump/stream.h"

namespace pdkv {
namespace {

// Far more than any wave has, and small enough that no product of sizes overflows.
constexpr uint64_t kMostRows = uint64_t{1} << 32;
constexpr uint64_t kMostStreamBytes = uint64_t{1} << 56;

Error outside() { return {EINVAL, "the selection is outside the cache"}; }

}  // namespace

Result<StreamPtr> Stream::of(const CacheMap& cache, Selection selection, uint64_t grain) {
  const auto& [cuts, blocks, first, count, piece, blank] = selection;
  if (cuts.empty() || blocks.empty() || cuts[0].tensor >= cache.size()) return outside();
  if (count == 0 || count > kMostRows || first > kMostRows || grain == 0) return outside();
  if (blank > 0 && (blank >= grain || count % grain != 0)) return outside();

  const uint64_t entry_rows = cache[cuts[0].tensor].rows;
  const uint64_t block_rows = piece ? piece : entry_rows;
  if (entry_rows % block_rows != 0 || first + count > blocks.size() * block_rows) return outside();
  const uint64_t last_entry = *std::ranges::max_element(blocks) / (entry_rows / block_rows);

  auto stream = std::make_shared<Stream>();
  stream->grain_ = std::min(grain, count);
  stream->places_.reserve(cuts.size());
  stream->starts_.reserve(cuts.size() + 1);
  stream->starts_.push_back(0);
  for (const Cut& cut : cuts) {
    if (cut.tensor >= cache.size()) return outside();
    TensorPlace place = cache[cut.tensor];
    const uint64_t first_head = cut.head * place.lanes, heads = cut.heads * place.lanes;
    if (heads == 0 || first_head + heads > place.heads) return outside();
    if (place.rows != entry_rows || last_entry >= place.entries) return outside();
    if (cut.quantised && !place.quantiser) return Error{EINVAL, "the tensor cannot be quantised"};
    const uint64_t values_before = first_head * place.width / bytes_in(place.quantiser.values);
    place.quantiser = cut.quantised ? place.quantiser.after(values_before) : Quantiser();
    place.address += first_head * place.head_stride;
    place.heads = heads;
    const uint64_t start = stream->starts_.back();
    const uint64_t row_bytes = Stretch{place, 0, count}.row_bytes();
    if (row_bytes > (kMostStreamBytes - start) / count) return outside();
    stream->places_.push_back(place);
    stream->starts_.push_back(start + count * row_bytes);
    stream->least_range_ = std::max(stream->least_range_, stream->grain_ * row_bytes);
  }
  stream->block_rows_ = block_rows;
  stream->selection_ = std::move(selection);
  return StreamPtr(std::move(stream));
}

uint64_t Stream::natural_grain(const CacheMap& cache, const Selection& selection) {
  if (selection.cuts.empty() || selection.cuts[0].tensor >= cache.size()) return 1;
  const uint64_t rows = selection.piece ? selection.piece : cache[selection.cuts[0].tensor].rows;
  return std::gcd(rows, std::gcd(selection.first, selection.count));
}

size_t Stream::cut_at(uint64_t position) const {
  return static_cast<size_t>(std::ranges::upper_bound(starts_, position) - starts_.begin()) - 1;
}

bool Stream::is_boundary(uint64_t position) const {
  if (position >= bytes()) return position == bytes();
  const size_t cut = cut_at(position);
  return (position - starts_[cut]) % (grain_ * row_bytes(cut)) == 0;
}

uint64_t Stream::range_end(uint64_t begin, uint64_t most) const {
  if (most >= bytes() - begin) return bytes();
  const size_t cut = cut_at(begin + most);
  const uint64_t into = begin + most - starts_[cut];
  const uint64_t step = grain_ * row_bytes(cut);
  const uint64_t end = starts_[cut] + into / step * step;
  return end > begin ? end : std::min(begin + step, starts_[cut + 1]);
}

std::vector<Stretch> Stream::stretches(uint64_t begin, uint64_t end) const {
  std::vector<Stretch> found;
  for (size_t cut = cut_at(begin); starts_[cut] < end; ++cut) {
    const uint64_t from = std::max(begin, starts_[cut]) - starts_[cut];
    const uint64_t to = std::min(end, starts_[cut + 1]) - starts_[cut];
    found.push_back({places_[cut], from / row_bytes(cut), to / row_bytes(cut)});
  }
  return found;
}

StreamPtr Copy::blanks(uint64_t address) const {
  const Selection& selection = stream->selection();
  if (!gather || selection.blank == 0) return nullptr;
  // Each cut's blank rows lie together, so they are described as a tensor of one row.
  CacheMap spans;
  Selection all{.cuts = {}, .blocks = {0}, .count = 1};
  uint64_t stretch_end = address + offset;
  for (const Stretch& stretch : stream->stretches(begin, end)) {
    stretch_end += stretch.bytes();
    if (stretch.to < selection.count) continue;
    const uint64_t bytes = selection.blank * stretch.row_bytes();
    all.cuts.push_back({static_cast<uint32_t>(spans.size()), 0, 1});
    spans.push_back({.allocation = kStagingArea,
                     .address = stretch_end - bytes,
                     .entry_stride = bytes,
                     .row_stride = bytes,
                     .head_stride = bytes,
                     .entries = 1,
                     .rows = 1,
                     .heads = 1,
                     .width = bytes});
  }
  if (spans.empty()) return nullptr;
  return std::get<StreamPtr>(Stream::of(spans, std::move(all), 1));
}

}  // namespace pdkv
