// Copies between a cache and its staging area. Each has finished when its method returns.
//
// One thread at a time may use a copier. A failure with the code ENOMEM may be tried again; after
// any other, the copier refuses all work.
#pragma once

#include <span>
#include <string>

#include "pump/stream.h"

namespace pdkv {

// The digest of some tokens is the same for any layout, copier and device.
//
// The tokens' stream is cut into pieces, and each is padded with zeroes to whole lines of int32
// words. A piece's number is the sum of its words, each times the weights of its line and of its
// column, modulo 2**64. The weights are odd, so a change within one word always changes the number.
// The sum is twice as wide as a word, so that even a word's sign bit moves 33 bits of it. Other
// changes, swaps among them, are therefore missed about once in a billion times at the worst.
inline constexpr uint64_t kDigestPiece = 2 * kMiB;  // unless one row of one cut is larger
inline constexpr uint64_t kLineWords = 1024, kLineBytes = 4 * kLineWords;

class CacheCopier {
 public:
  explicit CacheCopier(CacheMap cache) : cache_(std::move(cache)) {}
  virtual ~CacheCopier() = default;

  const CacheMap& cache() const { return cache_; }

  virtual Failure copy(const Copy& copy) = 0;

  // Gathers a whole selection to `offset` of the staging area, or scatters it from there.
  Failure copy_all(Selection selection, uint64_t offset, bool gather);

  Failure zero(std::vector<Selection> selections);

  // The selection's digest, which is a number for each of its pieces.
  Result<std::vector<uint64_t>> digest(Selection selection);

  // The bytes of each selection's stream. A device sends them to the host as plain runs of memory,
  // and it is the host that quantises. So they show what is there even if every operator is wrong.
  Result<std::vector<std::string>> fetch(std::vector<Selection> selections);

  // The bytes that a digest of this cache needs for one piece.
  static uint64_t piece_bytes(const CacheMap& cache);

 protected:
  // A run of one allocation's memory, and where on the host it goes.
  struct Fetch {
    uint64_t allocation, address;
    std::span<std::byte> into;
  };

  static uint64_t column_weight(uint64_t column);

  virtual uint64_t staging_bytes() const = 0;
  virtual Failure zero_stream(const Stream& stream) = 0;
  virtual Failure fetch_runs(std::span<const Fetch> runs) = 0;

  // Sets each of `sums` to the weighted sum of one line of the stream's bytes [begin, end).
  virtual Failure sum_lines(const Stream& stream, uint64_t begin, uint64_t end,
                            std::span<uint64_t> sums) = 0;

 private:
  CacheMap cache_;
};

// For a cache in the host's memory.
class HostCopier : public CacheCopier {
 public:
  HostCopier(CacheMap cache, uint64_t staging, uint64_t staging_bytes)
      : CacheCopier(std::move(cache)), staging_(staging), staging_bytes_(staging_bytes) {}

  Failure copy(const Copy& copy) override;

 protected:
  uint64_t staging_bytes() const override { return staging_bytes_; }
  Failure zero_stream(const Stream& stream) override;
  Failure fetch_runs(std::span<const Fetch> runs) override;
  Failure sum_lines(const Stream& stream, uint64_t begin, uint64_t end,
                    std::span<uint64_t> sums) override;

 private:
  void gather(const Stream& stream, uint64_t begin, uint64_t end, std::byte* into);

  uint64_t staging_, staging_bytes_;
  std::vector<int32_t> scratch_;
  std::vector<std::byte> floats_;  // some rows that are about to be quantised
};

}  // namespace pdkv
