#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "fault.h"
#include "syntax.h"

namespace ptx {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { next(); }

  Source module() {
    Source source;
    while (!token_.empty()) {
      if (accept(".version")) {
        const std::string number(next());
        source.version = static_cast<int>(std::strtod(number.c_str(), nullptr) * 10 + 0.25);
      } else if (accept(".target")) {
        if (!token_.starts_with("sm_")) unexpected();
        source.target = std::stoi(std::string(next().substr(3)));
        while (accept(",")) next();
      } else if (accept(".address_size")) {
        expect("64");
      } else if (accept(".entry")) {
        source.entries.push_back(entry());
      } else if (accept(".section")) {
        while (!token_.empty() && next() != "}") continue;
      } else if (token_ == ".global" || token_ == ".const" || token_ == ".shared") {
        source.variables.push_back(variable());
        expect(";");
      } else if (!accept(".visible") && !accept(".extern") && !accept(".weak") && !skip_remark()) {
        unexpected();
      }
    }
    if (source.version == 0 || source.target == 0) fail("the module lacks .version or .target");
    return source;
  }

 private:
  void skip_to(std::string_view end) {
    for (; at_ < text_.size() && !text_.substr(at_).starts_with(end); ++at_) {
      line_ += text_[at_] == '\n';
    }
  }

  void skip_blanks() {
    while (at_ < text_.size()) {
      if (std::isspace(static_cast<unsigned char>(text_[at_]))) {
        line_ += text_[at_++] == '\n';
      } else if (text_.substr(at_).starts_with("//")) {
        skip_to("\n");
      } else if (text_.substr(at_).starts_with("/*")) {
        skip_to("*/");
        at_ = std::min(at_ + 2, text_.size());
      } else {
        return;
      }
    }
  }

  // Returns the current token, and moves on.
  std::string_view next() {
    skip_blanks();
    const size_t start = at_;
    while (at_ < text_.size()) {
      const unsigned char c = text_[at_];
      if (std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.') {
        ++at_;
      } else if (text_.substr(at_).starts_with("::")) {
        at_ += 2;
      } else {
        break;
      }
    }
    if (at_ == start && at_ < text_.size()) ++at_;
    const std::string_view previous = token_;
    token_ = text_.substr(start, at_ - start);
    return previous;
  }

  bool accept(std::string_view word) {
    if (token_ != word) return false;
    next();
    return true;
  }
  void expect(std::string_view word) {
    if (!accept(word)) unexpected();
  }
  [[noreturn]] void unexpected() const {
    fail("line %d: '%s' is not expected or not modelled", line_, std::string(token_).c_str());
  }

  bool skip_remark() {
    if (token_ != ".loc" && token_ != ".file" && token_ != ".pragma") return false;
    if (token_ == ".pragma") {
      while (!token_.empty() && next() != ";") continue;
    } else {
      skip_to("\n");
      next();
    }
    return true;
  }

  bool at_number() const {
    return token_ == "-" || (!token_.empty() && token_[0] >= '0' && token_[0] <= '9');
  }

  Operand number() {
    const bool negative = accept("-");
    if (!at_number()) unexpected();
    const std::string word(next());
    Operand result{.kind = Operand::integer};
    const int prefix = word.size() > 2 && word[0] == '0' ? std::tolower(word[1]) : 0;
    if (prefix == 'f' || prefix == 'd') {
      result.kind = prefix == 'f' ? Operand::float32 : Operand::float64;
      result.bits = std::strtoull(word.c_str() + 2, nullptr, 16);
      result.bits ^= uint64_t{negative} << (prefix == 'f' ? 31 : 63);
    } else if (word.find('.') != std::string::npos) {
      result.kind = Operand::float64;
      const double value = std::strtod(word.c_str(), nullptr);
      result.bits = std::bit_cast<uint64_t>(negative ? -value : value);
    } else {
      result.bits = prefix == 'b' ? std::strtoull(word.c_str() + 2, nullptr, 2)
                                  : std::strtoull(word.c_str(), nullptr, 0);
      if (negative) result.bits = -result.bits;
    }
    return result;
  }

  Type type() {
    const Type result = token_.starts_with('.') ? type_named(token_.substr(1)) : Type();
    if (!result.kind) unexpected();
    next();
    return result;
  }

  Variable variable() {
    Variable result;
    const std::string_view space = next();
    result.space = space == ".shared"  ? Space::shared
                   : space == ".local" ? Space::local
                   : space == ".param" ? Space::parameter
                                       : Space::global;
    if (accept(".align")) result.alignment = number().bits;
    const Type element = type();
    const uint32_t width = element.bits / 8 * (element.pair ? 2 : 1);
    result.alignment = std::max(result.alignment, width);
    // These describe what a pointer points to, and not the parameter.
    while (token_.starts_with('.')) {
      if (next().ends_with(".align")) number();
    }
    result.name = next();
    result.size = width;
    while (accept("[")) {
      result.size *= token_ == "]" ? 0 : number().bits;
      expect("]");
    }
    if (accept("=")) {
      const bool braces = accept("{");
      do {
        const uint64_t bits = number().bits;
        for (uint32_t i = 0; i < width; ++i) result.initial.push_back(bits >> (8 * i));
      } while (braces && accept(","));
      if (braces) expect("}");
      result.size = std::max<uint32_t>(result.size, result.initial.size());
    }
    return result;
  }

  uint32_t thread_count() {
    uint32_t count = number().bits;
    while (accept(",")) count *= number().bits;
    return count;
  }

  Entry entry() {
    Entry result;
    result.name = next();
    if (accept("(")) {
      while (!accept(")")) {
        if (token_ != ".param") unexpected();
        result.variables.push_back(variable());
        accept(",");
      }
    }
    while (!accept("{")) {
      if (accept(".maxntid")) {
        result.most_threads = thread_count();
      } else if (accept(".reqntid")) {
        result.required_threads = thread_count();
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        number();
      } else if (!skip_remark()) {
        unexpected();
      }
    }
    body(result, -1);
    return result;
  }

  void registers(Scope& scope) {
    const bool wide = type().wide();
    do {
      const std::string name(next());
      if (accept("<")) {
        for (uint64_t i = number().bits; i-- > 0;) scope.registers[name + std::to_string(i)] = wide;
        expect(">");
      } else {
        scope.registers[name] = wide;
      }
    } while (accept(","));
    expect(";");
  }

  void body(Entry& entry, int parent) {
    const int scope = static_cast<int>(entry.scopes.size());
    entry.scopes.emplace_back().parent = parent;
    while (!accept("}")) {
      if (skip_remark()) continue;
      if (accept("{")) {
        body(entry, scope);
      } else if (token_.starts_with(".reg.")) {
        token_.remove_prefix(4);
        registers(entry.scopes[scope]);
      } else if (accept(".reg")) {
        registers(entry.scopes[scope]);
      } else if (token_ == ".shared" || token_ == ".local") {
        entry.variables.push_back(variable());
        expect(";");
      } else if (token_.empty() || token_.starts_with('.')) {
        unexpected();
      } else {
        statement(entry, scope);
      }
    }
  }

  void statement(Entry& entry, int scope) {
    Statement result{.line = line_, .scope = scope};
    if (accept("@")) {
      result.guard.negated = accept("!");
      result.guard.name = next();
    }
    result.opcode = next();
    if (accept(":")) {
      entry.scopes[scope].labels[result.opcode] = entry.statements.size();
      return;
    }
    if (!accept(";")) {
      do result.operands.push_back(operand());
      while (accept(","));
      expect(";");
    }
    entry.statements.push_back(std::move(result));
  }

  Operand operand() {
    if (at_number()) return number();
    Operand result;
    if (accept("{")) {
      result.kind = Operand::list;
      do result.parts.push_back(operand());
      while (accept(","));
      expect("}");
    } else if (accept("[")) {
      result = operand();
      result.kind = Operand::address;
      if (accept(",")) result.parts = operand().parts;
      expect("]");
    } else {
      result.negated = accept("!");
      result.name = next();
      if (accept("+") || token_ == "-") result.bits = number().bits;
      if (accept("|")) return {.kind = Operand::list, .parts = {result, operand()}};
    }
    return result;
  }

  std::string_view text_, token_;
  size_t at_ = 0;
  int line_ = 1;
};

}  // namespace

Type type_named(std::string_view word) {
  if (word == "pred") return {'p', 32};
  if (word == "tf32") return {'t', 32};
  if (word == "bf16" || word == "bf16x2") return {'g', 16, word.ends_with("x2")};
  if (word == "f16x2") return {'f', 16, true};
  if (word.empty() || std::string_view("busf").find(word[0]) == std::string_view::npos) return {};
  const std::string_view size = word.substr(1);
  const int bits = size == "8" ? 8 : size == "16" ? 16 : size == "32" ? 32 : size == "64" ? 64 : 0;
  return bits ? Type{word[0], bits} : Type{};
}

Source parse(std::string_view text) { return Parser(text).module(); }

}  // namespace ptx
