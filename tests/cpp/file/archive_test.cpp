#include <cmath>
#include <sstream>

#include "../graph/sketch.h"
#include "file/json.h"
#include "file/operations.h"
#include "graph/rewrite.h"
#include "samples.h"

namespace vitrify::file {
namespace {

using enum ElementOp;
using testing::HasSubstr;

/// It has every operation that can be saved, and no attribute at its default.
Graph everything() {
  Sketch g;
  const Extent n = g.symbol(6, 4, 100);
  const Value x = g.input({n, 4});
  const Value state = g.input({2});
  const Value image = g.input({1, 2, 9});
  const Value rows = g.input({3}, DType::I64);
  const Value codes = g.input({2, 2}, DType::U8);
  const Value filters = g.weight({4, 1, 3});
  g.output(g.add(op::Size{max(floor_div(3 * n * n, n + 1), min(n, 7) + 2)}));
  g.output(g.add(op::Iota{n - 1}));
  for (const double value : {0.1, -0.0, 1e300, -HUGE_VAL, std::nan("")}) {
    g.output(build::constant(g, DType::F64, value));
  }
  g.output(g.add(op::Constant{Scalar::lowest(DType::I64)}));
  g.output(g.reshape(g.cast(x, DType::BF16), {2, 2 * n}));
  g.output(build::slice(g, x, 0, n - 1, 2, -2));
  g.output(g.add(op::Extend{1, 2, n}, {x}));
  g.output(g.add(op::Unfold{2, 3, 2, 2}, {image}));
  g.output(build::pad(g, x, {0, 1}, {n, 2}, Scalar::real(DType::F32, 0.1)));
  g.output(build::concat(g, {x, g.relu(x)}, 1));
  const Value gathered = g.add(op::Gather{{op::Gather::indexed, 0}}, {x, rows});
  g.output(g.add(op::Scatter{{op::Gather::indexed, 0}, {0, 3}, {1, -1}, Max}, {x, gathered, rows}));
  g.output(g.add(op::Sort{1, 2, true, op::Sort::Order::Sorted}, {x}));
  g.output(g.add(op::Decode{Format::Int4, 8}, {codes, g.cast(codes, DType::F32)}));
  g.output(g.add(op::ReduceRanges{Max, 1}, {x, rows, rows}));
  g.output(g.add(op::Spread{}, {codes, codes}));
  g.output(g.matmul(g.transpose(x), x));
  g.output(g.add(op::Convolution{{2}, {3}, {1}, {4}, 2}, {image, filters}));
  g.output(g.add(op::Attention{Scalar::real(DType::F32, 0.5), true, false, true}, {x, x, x}));
  const Value holds = g.map(Less, {g.reshape(g.sum(x, {0, 1}), {}), g.constant(0)});
  const auto body = [&](Value, const Values& carried) {
    return build::branch(g, holds, {holds}, {g.tanh(carried[0])}, {g.relu(carried[0])});
  };
  g.add_update(g.repeat(g.integer(3), {state}, {holds}, body)[0], 1);
  g.require_less_equal(mod(n, 2), 0, "an even size");
  return prune(g);
}

Archive reloaded(const Archive& archive) { return read_archive(joined(write_archive(archive))); }

TEST(Archive, KeepsEveryOperationAndAttribute) {
  const Graph graph = everything();
  for (const Operation& operation : saved_operations()) {
    EXPECT_THAT(flatten(archive_of(graph)).metadata["program"],
                HasSubstr(fmt::format(R"("op":"{}")", saved_name(operation))));
  }
  EXPECT_EQ(to_string(reloaded(archive_of(graph)).entries[0].graph), to_string(graph));
}

TEST(Archive, KeepsAllBesideTheGraph) {
  Archive archive = archive_of(everything());
  archive.tensors.emplace("x1", floats({2}, {1, 2}));
  archive.aliases = {{"tied", "x5"}};
  archive.entries[0].settings = {false, 1000, {"fuse"}, true, true};
  archive.entries[0].structure = "[\"any\"]";
  const Archive same = reloaded(archive);
  EXPECT_EQ(joined(write_archive(same)).text(), joined(write_archive(archive)).text());
  EXPECT_EQ(same.entries[0].settings.extra_weight_memory, 1000);
  EXPECT_TRUE(same.entries[0].graph.inputs()[5].is_weight);
  EXPECT_FALSE(same.entries[0].graph.inputs()[1].is_weight) << "what is overwritten is state";
}

TEST(Archive, GainsNoCheckByBeingSavedAgain) {
  Sketch g;
  g.output(g.convolve(g.input({g.symbol(2), 2, g.symbol(9)}), {.channels = 3, .taps = 3}));
  const Archive once = reloaded(archive_of(g));
  EXPECT_EQ(reloaded(reloaded(once)).entries[0].graph.checks(), once.entries[0].graph.checks());
}

TEST(Archive, KnowsEveryFunctionOfFormatOne) {
  std::istringstream names(
      "cast bit_cast select neg abs add sub mul mul_add div rem max min equal not_equal less "
      "less_equal not and or xor shift_left shift_right floor ceil round trunc copy_sign sqrt exp "
      "expm1 log log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf "
      "erfc");
  for (std::string name; names >> name;) {
    EXPECT_EQ(std::ranges::count(element_ops(), name, &ElementOpInfo::name), 1) << name;
  }
}

TEST(Archive, DoesNotHoldOneProcessorsChoices) {
  Sketch g;
  g.output(g.add(op::Materialize{}, {g.input({2})}));
  EXPECT_THAT([&] { flatten(archive_of(g)); },
              fails(ErrorKind::Invalid, "materialize cannot be saved"));
}

/// A valid file, edited by a stranger. Its values are x0: float32[s0, 4], the weight x1:
/// float32[4], and x2: bool[].
class Forged : public testing::Test {
 protected:
  Forged() {
    Sketch g;
    g.output(g.input({g.symbol(2, 1), 4}));
    g.weight({4});
    g.input({}, DType::Bool);
    contents = flatten(archive_of(g));
    program = parse_json(contents.metadata["program"]);
  }

  Archive read() {
    contents.metadata["program"] = program.dump();
    return unflatten(contents);
  }
  void expect_refusal(const std::string& words) {
    EXPECT_THAT([&] { read(); }, fails(ErrorKind::BadFile, words));
  }
  Json& entry() { return program["entries"][0]; }
  Json& nodes() { return entry()["graph"]["nodes"]; }
  static Json size_node(const Json& extent) {
    return {{"op", "size"}, {"value", extent}, {"operands", Json::array()}};
  }
  /// A branch on value `condition`, whose sides are both `side`.
  static Json branch(const Json& side, int condition) {
    return {{"op", "branch"},
            {"then", side},
            {"otherwise", side},
            {"operands", {condition, condition}}};
  }

  Safetensors contents;
  Json program;
  Json identity = Json::parse(R"({"inputs": [{"dtype": "bool", "shape": []}], "nodes": [],
                                  "outputs": [{"value": 0, "overwrites": null}]})");
};

TEST_F(Forged, NodesAreRefused) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {R"({"op": "materialize", "operands": [0]})", "value 3: there is no operation 'materialize'"},
      {R"({"op": "input", "position": 7, "operands": []})", "no operation 'input'"},
      {R"({"op": "matmul", "operands": [0, 3]})", "value 3 is not yet defined"},
      {R"({"op": "concat", "operands": [0]})", "'axis' is missing"},
      {R"({"op": "concat", "axis": 4294967296, "operands": [0]})", "outside the limits"},
      {R"({"op": "slice", "axis": 1, "start": 2, "length": 3, "step": 1, "operands": [0]})",
       "bounds"},
      {R"({"op": "slice", "axis": 0, "start": 2, "length": 1, "step": 1, "operands": [0]})",
       "its optimal sizes do not suit"},
      {R"({"op": "reduce", "function": "add", "axes": [], "operands": [1]})", "no axis to reduce"},
      {R"({"op": "reshape", "shape": [5], "operands": [1]})", "the number of elements"},
      {R"({"op": "iota", "length": "s1", "operands": []})", "no symbol 's1'"},
      {R"({"op": "iota", "length": ["floor_div", 1, 0], "operands": []})", "a divisor"},
      {R"({"op": "broadcast", "shape": [281474976710656, 4], "operands": [0]})",
       "the limit on sizes"},
      {R"({"op": "extend", "axis": 0, "before": 281474976710656, "after": 0, "operands": [1]})",
       "the limit on sizes"},
  };
  for (const auto& [node, words] : cases) {
    nodes() = Json::array({Json::parse(node)});
    expect_refusal(words);
  }
}

TEST_F(Forged, SizesThatCouldOverflowOrDivideByZeroAreCheckedOnEachCall) {
  nodes() = {size_node(Json::parse(R"(["min", ["mul", "s0", "s0", "s0", "s0", "s0"], 3])")),
             size_node(Json::parse(R"(["floor_div", 1, ["add", "s0", -1]])"))};
  const Graph graph = read().entries[0].graph;
  const auto passes = [&](int64_t size) {
    return std::ranges::all_of(graph.checks(), [&](const auto& check) {
      return check.first.evaluate(std::array{size}) >= 0;
    });
  };
  EXPECT_FALSE(passes(1));
  EXPECT_TRUE(passes(100));
  EXPECT_FALSE(passes(1000));
}

TEST_F(Forged, SizesThatMultiplyOutToTooMuchAreRefused) {
  Json factors{"mul"};
  for (int i = 2; i < 100; ++i) factors.push_back({"add", {"floor_div", "s0", i}, 1});
  nodes() = Json::array({size_node(factors)});
  expect_refusal("past the limit of 256 atoms");
}

TEST_F(Forged, ABranchHasNoValueAndOverwritesNothing) {
  nodes() = Json::array({branch(identity, 2)});
  EXPECT_EQ(read().entries[0].graph.size(), 4);
  entry()["graph"]["outputs"][0]["value"] = 3;
  expect_refusal("no value but its items");
  nodes().push_back(branch(identity, 3));
  expect_refusal("value 4: branch(bool[], bool[]): a branch or a loop has no value");
  identity["outputs"][0]["overwrites"] = 0;
  nodes() = Json::array({branch(identity, 2)});
  expect_refusal("a side cannot overwrite its input");
}

TEST_F(Forged, DeepNestingIsRefused) {
  Json region = identity;
  for (int depth = 1; depth <= 17; ++depth) {
    nodes() = Json::array({branch(identity, 2)});
    nodes()[0]["then"] = region;
    if (depth <= 16) {
      EXPECT_NO_THROW(read());
    }
    Json outer = identity;
    outer["nodes"] = Json::array({branch(identity, 0)});
    outer["nodes"][0]["then"] = region;
    region = outer;
  }
  expect_refusal("nested past the limit of 16");
}

TEST_F(Forged, ALongRunOfCastsIsRefused) {
  const Json cast{{"op", "map"}, {"function", "cast"}, {"dtype", "int8"}};
  for (int operand = 2; nodes().size() <= 1024; ++operand) {
    nodes().push_back(cast);
    nodes().back()["operands"] = {operand};
  }
  expect_refusal("value 1027: a run of views and casts is past the limit of 1024");
}

TEST_F(Forged, TooManyValuesAreRefusedBeforeAnyIsRead) {
  nodes() = Json(250'000, 0);
  expect_refusal("past the limit of 250000 values");
}

TEST_F(Forged, AStoredTensorMustBeWhatTheGraphReads) {
  contents.arrays["x1"] = floats({3}, {});
  expect_refusal("the tensor 'x1' is float32[3], but is used as float32[4]");
  contents.arrays = {{"x0", floats({2, 4}, {})}};
  expect_refusal("is used as float32[s0, 4]");
}

TEST_F(Forged, AnEncoderMustMakeWhatIsStored) {
  program["encoders"] = Json::parse(R"([{"uses": [{"sources": ["w"], "result": "x1"}]}])");
  program["encoders"][0]["graph"] = identity;
  expect_refusal("the tensor 'x1' is float32[4], but is used as bool[]");
}

TEST_F(Forged, NamesMustFit) {
  entry()["inputs"] = {"x0", "x1"};
  expect_refusal("each input needs its name");
  entry()["inputs"] = {"x0", "x1", "x0"};
  expect_refusal("two inputs are named 'x0'");
  entry()["outputs"] = Json::array();
  expect_refusal("each output needs its name");
}

}  // namespace
}  // namespace vitrify::file
