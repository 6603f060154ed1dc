#include "pump/copier.h"

#include <array>
#include <bit>
#include <cstring>
#include <deque>

#include "kernels/copy.h"

namespace pdkv {
namespace {

// The host quantises about so many bytes at a time, which then stay in the processor's cache.
constexpr uint64_t kFloatsAtOnce = 64 << 10;

// Odd numbers with no pattern, by the mixing steps of SplitMix64.
uint64_t digest_weight(uint64_t seed) {
  uint64_t mixed = (seed + 1) * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
  return (mixed ^ (mixed >> 31)) | 1;
}

// Calls `visit(address, bytes)` for each contiguous part of a stretch, in order.
template <class Visit>
void for_each_span(const Stream& stream, const Stretch& stretch, Visit&& visit) {
  const TensorPlace& place = stretch.place;
  stream.for_each_run(stretch, stream.block_rows(), [&](uint64_t offset, uint64_t rows) {
    const uint64_t start = place.address + offset;
    if (place.rows_touch()) return visit(start, rows * place.row_bytes());
    for (uint64_t row = 0; row < rows; ++row) {
      for (uint64_t head = 0; head < place.heads; ++head) {
        visit(start + row * place.row_stride + head * place.head_stride, place.width);
      }
    }
  });
}

// The same for a stream's bytes [begin, end).
template <class Visit>
void for_each_span(const Stream& stream, uint64_t begin, uint64_t end, Visit visit) {
  for (const Stretch& stretch : stream.stretches(begin, end)) for_each_span(stream, stretch, visit);
}

}  // namespace

Failure CacheCopier::copy_all(Selection selection, uint64_t offset, bool gather) {
  if (!gather && std::ranges::any_of(selection.cuts, &Cut::quantised)) {
    return Error{EINVAL, "only a gather may quantise"};
  }
  const uint64_t grain = Stream::natural_grain(cache_, selection);
  const auto stream = Stream::of(cache_, std::move(selection), grain);
  if (const auto* error = std::get_if<Error>(&stream)) return *error;
  const StreamPtr& made = std::get<StreamPtr>(stream);
  if (offset > staging_bytes() || made->bytes() > staging_bytes() - offset) {
    return Error{EINVAL, "the selection does not fit the staging area"};
  }
  return copy({made, 0, made->bytes(), offset, gather});
}

Failure CacheCopier::zero(std::vector<Selection> selections) {
  for (Selection& selection : selections) {
    const auto stream = Stream::of(cache_, std::move(selection), 1);
    if (const auto* error = std::get_if<Error>(&stream)) return *error;
    if (Failure failure = zero_stream(*std::get<StreamPtr>(stream))) return failure;
  }
  return {};
}

Result<std::vector<uint64_t>> CacheCopier::digest(Selection selection) {
  const auto by_row = Stream::of(cache_, selection, 1);
  if (const auto* error = std::get_if<Error>(&by_row)) return *error;
  // The pieces depend only on the count of rows and the sizes of the cuts, which both sides share.
  // The grain is a power of two, as block sizes mostly are, so that pieces tend to be whole blocks.
  const uint64_t widest_row = std::get<StreamPtr>(by_row)->least_range();
  const uint64_t grain = std::bit_floor(std::max<uint64_t>(1, kDigestPiece / widest_row));
  const StreamPtr stream = std::get<StreamPtr>(Stream::of(cache_, std::move(selection), grain));

  std::vector<uint64_t> numbers, sums;
  for (uint64_t begin = 0; begin < stream->bytes();) {
    const uint64_t end = stream->range_end(begin, kDigestPiece);
    sums.resize((end - begin + kLineBytes - 1) / kLineBytes);
    if (Failure failure = sum_lines(*stream, begin, end, sums)) return *failure;
    uint64_t number = 0;
    for (size_t line = 0; line < sums.size(); ++line) {
      number += sums[line] * digest_weight(kLineWords + line);
    }
    numbers.push_back(number);
    begin = end;
  }
  return numbers;
}

Result<std::vector<std::string>> CacheCopier::fetch(std::vector<Selection> selections) {
  struct Part {
    size_t selection;
    Stretch stretch;
    std::vector<std::byte> bytes;  // as the cache has them
  };
  std::deque<Part> parts;
  std::vector<Fetch> runs;
  for (size_t number = 0; number < selections.size(); ++number) {
    const auto made = Stream::of(cache_, std::move(selections[number]), 1);
    if (const auto* error = std::get_if<Error>(&made)) return *error;
    const Stream& stream = *std::get<StreamPtr>(made);
    for (const Stretch& stretch : stream.stretches(0, stream.bytes())) {
      const uint64_t size = stretch.rows() * stretch.place.row_bytes();
      parts.push_back({number, stretch, std::vector<std::byte>(size)});
      std::span<std::byte> left = parts.back().bytes;
      for_each_span(stream, stretch, [&](uint64_t address, uint64_t bytes) {
        runs.push_back({stretch.place.allocation, address, left.first(bytes)});
        left = left.subspan(bytes);
      });
    }
  }
  if (Failure failure = fetch_runs(runs)) return *failure;

  std::vector<std::string> fetched(selections.size());
  for (auto& [number, stretch, bytes] : parts) {
    // Quantising in place is safe, since each int8 is written behind the float that gave it.
    const Quantiser& quantiser = stretch.place.quantiser;
    if (quantiser) quantiser.apply(bytes, stretch.row_bytes(), bytes.data());
    fetched[number].append(reinterpret_cast<const char*>(bytes.data()), stretch.bytes());
  }
  return fetched;
}

uint64_t CacheCopier::piece_bytes(const CacheMap& cache) {
  uint64_t bytes = kDigestPiece;
  for (const TensorPlace& place : cache) bytes = std::max(bytes, place.row_bytes());
  return (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
}

uint64_t CacheCopier::column_weight(uint64_t column) { return digest_weight(column); }

Failure HostCopier::copy(const Copy& copy) {
  std::byte* staged = pointer(staging_ + copy.offset);
  if (copy.gather) {
    gather(*copy.stream, copy.begin, copy.end, staged);
    const StreamPtr blanks = copy.blanks(staging_);
    return blanks ? zero_stream(*blanks) : Failure();
  }
  Copier kernel;
  for_each_span(*copy.stream, copy.begin, copy.end, [&](uint64_t address, uint64_t bytes) {
    kernel.add(pointer(address), staged, bytes);
    staged += bytes;
  });
  return {};
}

void HostCopier::gather(const Stream& stream, uint64_t begin, uint64_t end, std::byte* into) {
  Copier kernel;
  for (const Stretch& stretch : stream.stretches(begin, end)) {
    const TensorPlace& place = stretch.place;
    if (!place.quantiser) {
      for_each_span(stream, stretch, [&](uint64_t address, uint64_t bytes) {
        kernel.add(into, pointer(address), bytes);
        into += bytes;
      });
      continue;
    }
    const uint64_t most = std::max<uint64_t>(1, kFloatsAtOnce / place.row_bytes());
    for (uint64_t from = stretch.from; from < stretch.to; from += most) {
      const Stretch part{place, from, std::min(from + most, stretch.to)};
      floats_.clear();
      for_each_span(stream, part, [&](uint64_t address, uint64_t bytes) {
        floats_.insert(floats_.end(), pointer(address), pointer(address + bytes));
      });
      place.quantiser.apply(floats_, part.row_bytes(), into);
      into += part.bytes();
    }
  }
}

Failure HostCopier::zero_stream(const Stream& stream) {
  for_each_span(stream, 0, stream.bytes(),
                [](uint64_t address, uint64_t bytes) { std::memset(pointer(address), 0, bytes); });
  return {};
}

Failure HostCopier::fetch_runs(std::span<const Fetch> runs) {
  for (const Fetch& run : runs) std::memcpy(run.into.data(), pointer(run.address), run.into.size());
  return {};
}

Failure HostCopier::sum_lines(const Stream& stream, uint64_t begin, uint64_t end,
                              std::span<uint64_t> sums) {
  static const auto kColumns = [] {
    std::array<uint64_t, kLineWords> weights;
    for (size_t column = 0; column < kLineWords; ++column) weights[column] = column_weight(column);
    return weights;
  }();
  scratch_.resize(std::max(scratch_.size(), sums.size() * kLineWords));
  auto* piece = reinterpret_cast<std::byte*>(scratch_.data());
  gather(stream, begin, end, piece);
  std::memset(piece + (end - begin), 0, sums.size() * kLineBytes - (end - begin));
  for (size_t line = 0; line < sums.size(); ++line) {
    const int32_t* words = &scratch_[line * kLineWords];
    uint64_t sum = 0;
    for (size_t column = 0; column < kLineWords; ++column) {
      sum += static_cast<uint64_t>(int64_t{words[column]}) * kColumns[column];
    }
    sums[line] = sum;
  }
  return {};
}

}  // namespace pdkv
