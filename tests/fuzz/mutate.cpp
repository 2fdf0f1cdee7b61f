#include "mutate.h"

#include <algorithm>
#include <array>
#include <functional>

#include "compiler/compile.h"
#include "file/json.h"
#include "file/operations.h"
#include "seeds.h"

namespace vitrify::fuzz {
namespace {

using file::Json;
using Words = std::vector<std::string_view>;

/// The kinds of words in a program. One word of a kind can stand for another.
std::vector<Words> list_vocabularies() {
  std::vector<Words> all{{"add", "mul", "max", "min", "floor_div"},
                         {"nan", "inf", "-inf"},
                         {"s0", "s1"},
                         {file::sort_orders.begin(), file::sort_orders.end()}};
  const auto add = [&](const auto& rows, const auto& name_of) {
    all.emplace_back();
    for (const auto& row : rows) all.back().push_back(std::invoke(name_of, row));
  };
  add(element_ops(), &ElementOpInfo::name);
  add(formats(), &FormatInfo::name);
  add(file::saved_operations(), file::saved_name);
  all.emplace_back();
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) all.back().push_back(name(DType(i)));
  return all;
}

/// The nodes of the seeds, to be grafted onto other programs.
std::vector<Json> list_donors() {
  std::vector<Json> nodes;
  for (const std::string& seed : program_seeds()) {
    const Json program = Json::parse(seed);
    for (const Json& node : program.at("entries").at(0).at("graph").at("nodes"))
      nodes.push_back(node);
  }
  return nodes;
}

class Mutator {
 public:
  Mutator(Json& program, Random& random) : program_(program), random_(random) {
    survey(program, "");
  }

  void mutate() {
    switch (below(10)) {
      case 0:
      case 1:
      case 2:
        return change(sizes_, /*everywhere=*/true, [&](const Json& old) { return size(old); });
      case 3:
        return change(sizes_, /*everywhere=*/false, [&](const Json& old) { return size(old); });
      case 4:
        return change(numbers_, /*everywhere=*/false, [&](const Json& old) { return number(old); });
      case 5:
      case 6: return change(words_, below(2) == 0, [&](const Json& old) { return word(old); });
      case 7:
        return change(others_, /*everywhere=*/false, [&](const Json& old) { return other(old); });
      case 8: return graft();
      default: return below(2) == 0 ? graft() : change_setting();
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }
  const auto& pick(const auto& items) { return items[below(items.size())]; }

  /// Sorts the parts of the program by what may be put in their place.
  void survey(Json& json, std::string_view key) {
    constexpr std::array size_keys{"shape", "start", "starts", "length", "before",
                                   "after", "size",  "stride", "count",  "opt"};
    if (json.is_object()) {
      if (json.contains("nodes")) graphs_.push_back(&json);
      for (auto& [name, member] : json.get_ref<Json::object_t&>()) survey(member, name);
    } else if (json.is_array()) {
      for (Json& item : json) survey(item, key);
    }
    if (json.is_number_integer() && std::ranges::count(size_keys, key) > 0) sizes_.push_back(&json);
    (json.is_number() ? numbers_ : json.is_string() ? words_ : others_).push_back(&json);
  }

  /// Replaces one of `places`, and perhaps all that are equal to it.
  void change(const std::vector<Json*>& places, bool everywhere,
              const std::function<Json(const Json&)>& replace) {
    if (places.empty()) return;
    Json* chosen = pick(places);
    const Json old = *chosen;
    const Json next = replace(old);
    for (Json* place : everywhere ? places : std::vector{chosen}) {
      if (*place == old) *place = next;
    }
  }

  Json number(const Json& old) {
    const int64_t nearby = static_cast<int64_t>(below(7)) - 3;
    const auto kind = below(8);
    if (kind < 2) return static_cast<int64_t>(below(70));
    if (kind == 2) return nearby;
    if (kind == 3) {
      // The edges of the integer types, and of the format's limits.
      const int bits = pick(std::array{7, 8, 12, 15, 16, 20, 24, 30, 31, 32, 40, 47, 48, 62});
      return ((int64_t{1} << bits) - static_cast<int64_t>(below(2))) * (below(8) == 0 ? -1 : 1);
    }
    if (!old.is_number_integer()) return pick(std::array{0.0, -0.0, 1e-320, -1e30, 1e300, 0x1p63});
    return static_cast<int64_t>(kind == 4 ? old.get<uint64_t>() * 2 : old.get<uint64_t>() + nearby);
  }

  Json size(const Json& old) {
    if (below(4) != 0) return number(old);
    const auto operand = [&] {
      return below(2) == 0 ? Json(pick(std::array{"s0", "s0", "s1"})) : number(old);
    };
    if (below(2) == 0) return "s0";
    return Json::array({pick(vocabularies().front()), operand(), operand()});
  }

  Json word(const Json& old) {
    std::vector<const Words*> kinds;
    for (const Words& words : vocabularies()) {
      if (std::ranges::count(words, old.get<std::string>()) > 0) kinds.push_back(&words);
    }
    return kinds.empty() ? *pick(words_) : Json(pick(*pick(kinds)));
  }

  Json other(Json old) {
    if (old.is_boolean()) return !old.get<bool>();
    if (old.is_null()) return below(2) == 0 ? Json(below(4)) : Json(pick(vocabularies().front()));
    if (!old.is_array() || old.empty()) return *pick(others_);
    const size_t position = below(old.size());
    switch (below(3)) {
      case 0: old.erase(position); break;
      case 1: old.push_back(Json(old[position])); break;
      default: std::swap(old[position], old[below(old.size())]);
    }
    return old;
  }

  /// Puts another program's node at the end of a graph, and makes it a result.
  void graft() {
    static const std::vector<Json> donors = list_donors();
    if (graphs_.empty()) return;
    Json& graph = *pick(graphs_);
    const size_t values = graph["inputs"].size() + graph["nodes"].size();
    if (values == 0 || graph["outputs"].empty()) return;
    Json node = pick(donors);
    Json& result = graph["outputs"][below(graph["outputs"].size())]["value"];
    for (Json& operand : node["operands"]) operand = below(2) == 0 ? result : Json(below(values));
    result = values;
    graph["nodes"].push_back(std::move(node));
  }

  void change_setting() {
    Json& settings = program_.at("entries").at(0)["settings"];
    switch (below(4)) {
      case 0: settings["freeze"] = below(2) == 0; break;
      case 1: settings["allow_bfloat16"] = true; break;
      case 2: settings["disabled_passes"].push_back(pick(optional_passes())); break;
      default: program_["stored"].push_back(fmt::format("x{}", below(4)));
    }
  }

  static const std::vector<Words>& vocabularies() {
    static const std::vector<Words> all = list_vocabularies();
    return all;
  }

  Json& program_;
  Random& random_;
  std::vector<Json*> graphs_;
  std::vector<Json*> sizes_;
  std::vector<Json*> numbers_;
  std::vector<Json*> words_;
  std::vector<Json*> others_;
};

}  // namespace

std::string mutate_header(std::string_view input, Random& random) {
  constexpr std::string_view characters = "00112345678999-.eL ,:\"'\\()[]{}<>|fiubTF\n\xff";
  std::string text(input);
  if (text.empty()) return text;
  const size_t position = random() % text.size();
  switch (random() % 8) {
    case 0: return text.erase(position);
    case 1: text[position] = static_cast<char>(random()); return text;
    case 2:
    case 3: {
      // A run of digits lengthens a number, and the stated length of the header follows.
      const size_t length = text.starts_with("\x93NUMPY") ? 8 : 0;
      const size_t digit = text.find_first_of("0123456789", position);
      const size_t count = 1 + random() % 20;
      if (digit == std::string::npos || length >= text.size()) return text;
      text[length] = static_cast<char>(text[length] + count);
      return text.insert(digit, count, static_cast<char>('1' + random() % 9));
    }
    default: text[position] = characters[random() % characters.size()]; return text;
  }
}

std::string mutate_program(std::string_view input, Random& random) {
  try {
    Json program = file::parse_json(input);
    do {
      Mutator(program, random).mutate();
    } while (random() % 4 == 0);
    return program.dump();
  } catch (const std::exception&) {
    // Earlier changes have left too little of a program.
    return mutate_header(input, random);
  }
}

}  // namespace vitrify::fuzz
