// The copies that change what they move: into or out of the NZ order, and from floats to int8.
//
// Each is a plain move between the cache and the `work` memory, and a few operators between that
// and the packed end. All are queued on the copier's stream, so nothing waits for the device until
// the copy ends. Neighbouring stretches that are alike share those operators, as a *batch*.
//
// A block in the NZ order is [lane, row, 32 bytes]. An index could reorder it, but would need a
// number for every 32 bytes. So its memory is moved as it lies, and one copy swaps the two axes.
#include <bit>

#include "pump/device_copier.h"

namespace pdkv {
namespace {

// The bytes of work memory that one row of the stretch needs.
uint64_t work_per_row(const Stretch& stretch) {
  const Quantiser& quantiser = stretch.place.quantiser;
  const bool widens = quantiser && quantiser.arithmetic != quantiser.values;
  const uint64_t widened = widens ? stretch.row_bytes() * bytes_in(quantiser.arithmetic) : 0;
  return stretch.place.row_bytes() + widened;
}

int64_t signed_size(uint64_t size) { return static_cast<int64_t>(size); }

// Whether the same operators can convert `next` together with a batch.
bool joins(const Stream& stream, std::span<const Stretch> batch, const Stretch& next) {
  const Stretch &first = batch.front(), &last = batch.back();
  const Quantiser &ours = last.place.quantiser, &theirs = next.place.quantiser;
  if (bool{ours} != bool{theirs} || last.by_head != next.by_head) return false;
  if (!ours && !next.by_head) return true;
  if (last.place.row_bytes() != next.place.row_bytes()) return false;
  if (!ours) return stream.rows_together(last) == stream.rows_together(next);

  if (last.rows() != next.rows()) return false;
  if (ours.values != theirs.values || ours.arithmetic != theirs.arithmetic) return false;

  // Their multipliers must be one view, and so lie at equal distances. Their offsets, if they have
  // any, must lie at those same distances.
  const ptrdiff_t apart = theirs.multipliers - ours.multipliers;
  const ptrdiff_t from_first = theirs.multipliers - first.place.quantiser.multipliers;
  if (apart < 0 || from_first != apart * std::ssize(batch)) return false;
  if (!ours.offsets || !theirs.offsets) return ours.offsets == theirs.offsets;
  return theirs.offsets - ours.offsets == apart;
}

}  // namespace

// Plans the operators for some stretches, with whatever conversion each needs.
void DeviceCopier::convert(const Stream& stream, std::vector<Stretch> stretches, Action action,
                           Packed packed) {
  if (buffers_.work.size == 0) return move(stream, std::move(stretches), action, packed);

  std::vector<Stretch> batch;
  uint64_t work_used = 0;
  const auto end_batch = [&] {
    if (batch.front().place.quantiser) {
      quantise(stream, batch, packed);
    } else if (batch.front().by_head) {
      reorder(stream, batch, action, packed);
    } else {
      move(stream, batch, action, packed);
    }
    for (const Stretch& stretch : batch) packed.offset += stretch.bytes();
    batch.clear();
    work_used = 0;
  };
  for (const Stretch& stretch : fitting_the_work(stream, stretches)) {
    const bool converted = stretch.place.quantiser || stretch.by_head;
    const uint64_t work = converted ? stretch.rows() * work_per_row(stretch) : 0;
    const bool fits = work_used + work <= buffers_.work.size;
    if (!batch.empty() && !(fits && joins(stream, batch, stretch))) end_batch();
    batch.push_back(stretch);
    work_used += work;
  }
  if (!batch.empty()) end_batch();
}

// Cuts the stretches that need more work memory than there is, and marks those to be reordered.
std::vector<Stretch> DeviceCopier::fitting_the_work(const Stream& stream,
                                                    std::span<const Stretch> stretches) const {
  std::vector<Stretch> parts;
  for (const Stretch& whole : stretches) {
    const TensorPlace& place = whole.place;
    if (!place.quantiser && place.lanes == 1) {
      parts.push_back(whole);
      continue;
    }
    const uint64_t room = buffers_.work.size / work_per_row(whole), block = stream.block_rows();
    const uint64_t most = room >= block ? room - room % block : std::bit_floor(room);
    for (uint64_t from = whole.from; from < whole.to; from += most) {
      Stretch part{place, from, std::min(from + most, whole.to)};
      part.by_head = !place.quantiser && stream.rows_together(part) > 1;
      parts.push_back(part);
    }
  }
  return parts;
}

// In the cache and in the work memory a batch is [run, lane, row, bytes], and packed it is
// [run, row, lane, bytes].
void DeviceCopier::reorder(const Stream& stream, const std::vector<Stretch>& batch, Action action,
                           Packed packed) {
  const TensorPlace& place = batch.front().place;
  const uint64_t run_rows = stream.rows_together(batch.front());
  uint64_t rows = 0;
  for (const Stretch& stretch : batch) rows += stretch.rows();
  const uint64_t word = packed.memory->words && (packed.offset | place.width) % 4 == 0 ? 4 : 1;
  const int64_t runs = signed_size(rows / run_rows), width = signed_size(place.width / word);

  // From [run, a, b, bytes] to [run, b, a, bytes].
  const auto swap_axes = [&](Packed to, Packed from, int64_t a, int64_t b) {
    const Strided source{from.memory->flat(word),
                         from.offset / word,
                         {runs, b, a, width},
                         {a * b * width, width, b * width, 1}};
    const Strided target = Strided::dense(to.memory->flat(word), to.offset / word, source.sizes);
    launches_.push_back([=, this] { torch_.copy(target, source); });
  };
  const Packed work{&buffers_.work, 0};
  if (action == Action::kGather) {
    move(stream, batch, action, work);
    swap_axes(packed, work, signed_size(place.heads), signed_size(run_rows));
  } else {
    swap_axes(work, packed, signed_size(run_rows), signed_size(place.heads));
    move(stream, batch, action, work);
  }
}

// A batch is [stretch, row, value]. If its arithmetic is wider than its values, the work memory has
// the products first, since they need the stricter alignment, and then the gathered values.
void DeviceCopier::quantise(const Stream& stream, std::vector<Stretch> batch, Packed packed) {
  const Quantiser quantiser = batch.front().place.quantiser;
  const int64_t row_values = signed_size(batch.front().row_bytes());
  const std::vector<int64_t> sizes{std::ssize(batch), signed_size(batch.front().rows()),
                                   row_values};
  const int64_t apart =
      batch.size() > 1 ? batch[1].place.quantiser.multipliers - quantiser.multipliers : row_values;
  const bool widens = quantiser.arithmetic != quantiser.values;
  const uint64_t count = batch.size() * batch.front().bytes();
  const uint64_t gathered_at = widens ? count * bytes_in(quantiser.arithmetic) : 0;

  for (Stretch& stretch : batch) stretch.place.quantiser = {};
  move(stream, std::move(batch), Action::kGather, {&buffers_.work, gathered_at});

  const FloatViews& floats = buffers_.floats_of(quantiser.arithmetic);
  const auto on_device = [&](const float* numbers) {
    const auto offset = static_cast<uint64_t>(numbers - buffers_.host_table);
    return Strided{floats.table.get(), offset, {sizes[0], 1, row_values}, {apart, row_values, 1}};
  };
  const Strided gathered = Strided::dense(buffers_.floats_of(quantiser.values).work.get(),
                                          gathered_at / bytes_in(quantiser.values), sizes);
  const Strided product = Strided::dense(floats.work.get(), 0, sizes);
  const Strided multipliers = on_device(quantiser.multipliers);
  const Strided offsets = quantiser.offsets ? on_device(quantiser.offsets) : Strided();
  const View least{floats.limits.get(), 0, 1}, most{floats.limits.get(), 1, 1};
  const Strided result = Strided::dense(packed.memory->bytes.get(), packed.offset, sizes);
  launches_.push_back([=, this] {
    torch_.multiply(gathered, multipliers, product);
    const Torch::Tensor sum = offsets.base ? torch_.add(product, offsets) : nullptr;
    const Strided values = sum ? Strided::dense(sum.get(), 0, sizes) : product;
    torch_.round(values);
    torch_.clamp(values, least, most);
    torch_.copy(result, values);
  });
}

}  // namespace pdkv
