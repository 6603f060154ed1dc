#include "pump/messages.h"

#include <bit>
#include <cstring>

namespace pdkv {
namespace {

static_assert(std::endian::native == std::endian::little, "numbers travel as they lie in memory");

// A frame needs no version: two agents have compared theirs long before they stage a wave.
constexpr std::string_view kMagic = "pump";

// Each message's fields are listed once, for an Encoder to write and a Decoder to fill.
void fields(auto& io, Stage& m) {
  Selection& s = m.selection;
  io(m.wave, s.cuts, s.blocks, s.first, s.count, s.piece, s.blank);
  io(m.grain, m.range_bytes, m.siblings, m.patience_us, m.lease_us);
}
void fields(auto& io, Credit& m) { io(m.wave, m.serial, m.begin); }
void fields(auto& io, Drop& m) { io(m.wave); }
void fields(auto& io, Alive& m) { io(m.oldest); }
void fields(auto& io, Ready& m) { io(m.wave, m.serial, m.begin, m.end, m.offset); }
void fields(auto& io, Kept& m) { io(m.wave, m.serial); }
void fields(auto& io, Refused& m) { io(m.wave, m.outcome.code, m.outcome.message); }

struct Encoder {
  std::string bytes{kMagic};

  void operator()(const auto&... values) { (put(values), ...); }

  void put(const auto& value) {
    if constexpr (requires { value.data(); }) {
      put(uint64_t{value.size()});
      if (value.empty()) return;
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
    } else {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
  }
};

struct Decoder {
  std::string_view rest;
  bool sound = true;  // false once a field has run past the frame's end

  void operator()(auto&... values) { (get(values), ...); }

  void get(auto& value) {
    if constexpr (requires { value.data(); }) {
      uint64_t size = 0;
      get(size);
      sound = sound && size <= rest.size() / sizeof(value[0]);
      if (!sound || size == 0) return;
      value.resize(size);
      take(value.data(), size * sizeof(value[0]));
    } else {
      take(&value, sizeof(value));
    }
  }

  void take(void* into, size_t size) {
    sound = sound && size <= rest.size();
    if (!sound) return;
    std::memcpy(into, rest.data(), size);
    rest.remove_prefix(size);
  }
};

template <size_t kKind = 0>
std::optional<Message> blank_message(uint8_t kind) {
  if constexpr (kKind == std::variant_size_v<Message>) {
    return {};
  } else {
    return kind == kKind ? Message(std::in_place_index<kKind>) : blank_message<kKind + 1>(kind);
  }
}

}  // namespace

bool is_pump_frame(std::string_view bytes) { return bytes.starts_with(kMagic); }

std::string encode(Batch batch) {
  Encoder encoder;
  encoder(batch.reader, batch.rank);
  for (Message& message : batch.messages) {
    encoder(static_cast<uint8_t>(message.index()));
    std::visit([&](auto& each) { fields(encoder, each); }, message);
  }
  return std::move(encoder.bytes);
}

std::optional<Batch> decode(std::string_view bytes) {
  if (!is_pump_frame(bytes)) return {};
  Decoder decoder{bytes.substr(kMagic.size())};
  Batch batch;
  decoder(batch.reader, batch.rank);
  while (decoder.sound && !decoder.rest.empty()) {
    uint8_t kind = 0;
    decoder(kind);
    std::optional<Message> message = blank_message(kind);
    if (!message) return {};
    std::visit([&](auto& each) { fields(decoder, each); }, *message);
    batch.messages.push_back(std::move(*message));
  }
  if (!decoder.sound) return {};
  return batch;
}

}  // namespace pdkv
