#include <array>
#include <charconv>
#include <optional>

#include "base/text.h"
#include "text/components.h"

namespace vitrify::text {
namespace {

using file::as_text;
using file::member;

/// `change` gets each piece, its position and how many there are.
Decoder on_each(std::function<std::string(std::string, size_t, size_t)> change) {
  return [change = std::move(change)](Words pieces) {
    for (size_t i = 0; i < pieces.size(); ++i)
      pieces[i] = change(std::move(pieces[i]), i, pieces.size());
    return pieces;
  };
}

Decoder read_byte_level() {
  std::unordered_map<std::string_view, char> bytes;
  for (int byte = 0; const std::string& character : byte_characters())
    bytes[character] = static_cast<char>(byte++);
  return [bytes](const Words& pieces) {
    std::string all;
    for (const std::string& piece : pieces) {
      std::string own;
      for (const std::string_view character : characters(piece)) {
        // An added token is plain text.
        if (!bytes.contains(character)) {
          own = piece;
          break;
        }
        own += bytes.at(character);
      }
      all += own;
    }
    return Words{repair_utf8(all)};
  };
}

std::optional<char> as_byte(const std::string& piece) {
  uint8_t byte = 0;
  if (piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>') ||
      std::from_chars(&piece[3], &piece[5], byte, 16).ptr != &piece[5]) {
    return std::nullopt;
  }
  return static_cast<char>(byte);
}

Words join_bytes(const Words& pieces) {
  Words joined;
  std::string run;
  const auto end_run = [&] {
    if (!is_utf8(run)) {
      joined.insert(joined.end(), run.size(), "\uFFFD");
    } else if (!run.empty()) {
      joined.push_back(run);
    }
    run.clear();
  };
  for (const std::string& piece : pieces) {
    if (const std::optional<char> byte = as_byte(piece)) {
      run += *byte;
    } else {
      end_run();
      joined.push_back(piece);
    }
  }
  end_run();
  return joined;
}

Decoder read_word_piece(const Json& json) {
  return on_each([prefix = as_text(member(json, "prefix")), cleans = flag(json, "cleanup")](
                     std::string piece, size_t position, size_t /*count*/) {
    if (position > 0) piece = piece.starts_with(prefix) ? piece.substr(prefix.size()) : ' ' + piece;
    for (const std::string_view spaced :
         {" .", " ?", " !", " ,", " n't", " 'm", " 's", " 've", " 're"}) {
      if (cleans) piece = replace_all(piece, spaced, spaced.substr(1));
    }
    return piece;
  });
}

Decoder read_strip(const Json& json) {
  return on_each([mark = as_text(member(json, "content")),
                  start = file::as_integer(member(json, "start"), 0, UINT16_MAX),
                  stop = file::as_integer(member(json, "stop"), 0, UINT16_MAX)](std::string piece,
                                                                                size_t, size_t) {
    for (int64_t i = 0; i < start && piece.starts_with(mark); ++i) piece.erase(0, mark.size());
    for (int64_t i = 0; i < stop && piece.ends_with(mark); ++i)
      piece.resize(piece.size() - mark.size());
    return piece;
  });
}

}  // namespace

Decoder read_decoder(const Json& json) {
  if (json.is_null())
    return [](const Words& pieces) { return Words{join(pieces, " ", std::identity())}; };
  const std::string& kind = kind_of(json);
  if (kind == "ByteLevel") return read_byte_level();
  if (kind == "ByteFallback") return join_bytes;
  if (kind == "WordPiece") return read_word_piece(json);
  if (kind == "Strip") return read_strip(json);
  if (kind == "Fuse")
    return [](const Words& pieces) { return Words{join(pieces, "", std::identity())}; };
  if (kind == "Replace") {
    return on_each(
        [pattern = read_pattern(json), with = as_text(member(json, "content"))](
            const std::string& piece, size_t, size_t) { return pattern.replace(piece, with); });
  }
  if (kind == "Metaspace") {
    return on_each(
        [mark = as_text(member(json, "replacement")), prepends = prepend_scheme(json) != "never"](
            const std::string& piece, size_t position, size_t) {
          return replace_all(piece, mark, position == 0 && prepends ? "" : " ");
        });
  }
  if (kind == "BPEDecoder") {
    return on_each([mark = as_text(member(json, "suffix"))](const std::string& piece,
                                                            size_t position, size_t count) {
      return replace_all(piece, mark, position + 1 == count ? "" : " ");
    });
  }
  if (kind != "Sequence") refuse_kind("decoder", json);
  std::vector<Decoder> steps;
  for (const Json& step : file::as_list(member(json, "decoders")))
    steps.push_back(read_decoder(step));
  return [steps](Words pieces) {
    for (const Decoder& step : steps) pieces = step(std::move(pieces));
    return pieces;
  };
}

}  // namespace vitrify::text
