#include "cpu/select/winograd.h"

#include "cpu/select/operations.h"
#include "cpu/select/panels.h"
#include "graph/build.h"

namespace vitrify::cpu {
namespace {

// From the points 0, 1, -1 and infinity; and from those with 2 and -2.
// clang-format off
constexpr std::array<double, 16> input_2{1,  0, -1,  0,
                                         0,  1,  1,  0,
                                         0, -1,  1,  0,
                                         0, -1,  0,  1};
constexpr std::array<double, 12> filter_2{1,    0,   0,
                                          0.5,  0.5, 0.5,
                                          0.5, -0.5, 0.5,
                                          0,    0,   1};
constexpr std::array<double, 8> output_2{1, 1,  1, 0,
                                         0, 1, -1, 1};
constexpr std::array<double, 12> taps_2{1, 0,  0, 0,
                                        0, 1, -1, 0,
                                        0, 0,  0, 1};
constexpr std::array<double, 36> input_4{4,  0, -5,  0, 1, 0,
                                         0, -4, -4,  1, 1, 0,
                                         0,  4, -4, -1, 1, 0,
                                         0, -2, -1,  2, 1, 0,
                                         0,  2, -1, -2, 1, 0,
                                         0,  4,  0, -5, 0, 1};
constexpr std::array<double, 18> filter_4{ 1.0 / 4,   0,         0,
                                          -1.0 / 6,  -1.0 / 6,  -1.0 / 6,
                                          -1.0 / 6,   1.0 / 6,  -1.0 / 6,
                                           1.0 / 24,  1.0 / 12,  1.0 / 6,
                                           1.0 / 24, -1.0 / 12,  1.0 / 6,
                                           0,         0,         1};
constexpr std::array<double, 24> output_4{1, 1,  1, 1,  1, 0,
                                          0, 1, -1, 2, -2, 0,
                                          0, 1,  1, 4,  4, 0,
                                          0, 1, -1, 8, -8, 1};
constexpr std::array<double, 18> taps_4{4,  0, 0, 0, 0, 0,
                                        0, -3, 3, 0, 0, 0,
                                        0,  0, 0, 0, 0, 1};
// The latter on the pixels a b b c c d, whose transform vanishes at the point -1.
constexpr std::array<double, 20> input_doubled{4, -5,  1, 0,
                                               0, -8,  2, 0,
                                               0, -3,  3, 0,
                                               0,  1, -1, 0,
                                               0,  4, -5, 1};
constexpr std::array<double, 15> filter_doubled{ 1.0 / 4,   0,         0,
                                                -1.0 / 6,  -1.0 / 6,  -1.0 / 6,
                                                 1.0 / 24,  1.0 / 12,  1.0 / 6,
                                                 1.0 / 24, -1.0 / 12,  1.0 / 6,
                                                 0,         0,         1};
constexpr std::array<double, 20> output_doubled{1, 1, 1,  1, 0,
                                                0, 1, 2, -2, 0,
                                                0, 1, 4,  4, 0,
                                                0, 1, 8, -8, 1};
constexpr std::array<double, 15> taps_doubled{4, 0, 0,  0, 0,
                                              0, 0, 6, -6, 0,
                                              0, 0, 0,  0, 1};
// clang-format on

constexpr std::array<WinogradForm, 3> forms{
    {{2, 2, input_2, filter_2, output_2, taps_2},
     {4, 4, input_4, filter_4, output_4, taps_4},
     {4, 2, input_doubled, filter_doubled, output_doubled, taps_doubled}}};

/// From this many patches on, there are enough blocks of them for each task to transform its own
/// into scratch memory. With fewer, tasks share patches, which an earlier step transforms once.
constexpr int64_t many_patches = 512;

/// G as a tensor of shape [side, 3].
Value filter_matrix(Graph& graph, const WinogradForm& form, DType dtype) {
  const Value entry = graph.add(op::Iota{std::ssize(form.filter)});
  Value matrix = build::constant(graph, dtype, 0);
  for (size_t i = 0; i < form.filter.size(); ++i) {
    const Value here =
        build::map(graph, ElementOp::Equal,
                   {entry, build::constant(graph, DType::I64, static_cast<double>(i))});
    matrix = build::map(graph, ElementOp::Select,
                        {here, build::constant(graph, dtype, form.filter[i]), matrix});
  }
  return build::reshape(graph, matrix, {form.side(), 3});
}

/// G w G^T for each filter and channel, as [panels, positions, channels, width].
Value transform_weights(Graph& graph, const WinogradForm& form, Value weights, int64_t width) {
  const DType dtype = graph.dtype(weights);
  const Shape filter = graph.shape(weights);
  const Value by_tap = build::reshape(graph, build::permute(graph, weights, {2, 3, 1, 0}),
                                      {9 * filter[1], filter[0]});
  const Value packed = build::cast(graph, pack_panels(graph, by_tap, width), dtype);
  const Extent panels = graph.shape(packed)[0];

  const Value matrix = filter_matrix(graph, form, dtype);
  const int side = form.side();
  const Value both = build::map(graph, ElementOp::Mul,
                                {build::reshape(graph, matrix, {side, 1, 3, 1}),
                                 build::reshape(graph, matrix, {1, side, 1, 3})});
  const Value terms = build::map(graph, ElementOp::Mul,
                                 {build::reshape(graph, packed, {panels, 1, 9, filter[1] * width}),
                                  build::reshape(graph, both, {1, form.positions(), 9, 1})});
  const Value sums = build::reduce(graph, ElementOp::Add, terms, {2});
  return graph.add(op::Materialize{},
                   {build::reshape(graph, sums, {panels, form.positions(), filter[1], width})});
}

/// As [panels, channels, taps, width].
Value pack_taps(Graph& graph, Value weights, int64_t width) {
  const Shape filter = graph.shape(weights);
  const Value by_channel =
      build::reshape(graph, build::move_axis(graph, weights, 0, 3), {9 * filter[1], filter[0]});
  return build::cut(graph, pack_panels(graph, by_channel, width), 1, 9);
}

}  // namespace

std::span<const WinogradForm> winograd_forms() { return forms; }

Extent position_stride(const Extent& elements) {
  constexpr int64_t line = cache_line_bytes / sizeof(float);
  return ceil_div(elements, 2 * line) * (2 * line) + line;
}

Value winograd_convolve(Graph& graph, const Target& target, const WinogradVariant& variant,
                        Value input, Value weights, const Extent& height, const Extent& width) {
  const int number = variant.form;
  const Shape shape = graph.shape(input);
  const WinogradForm& form = winograd_form(number);
  const int patch = form.patch;
  const int64_t panel_width = target.panel_width(graph.dtype(input));
  const Value panels = variant.keeps_taps ? pack_taps(graph, weights, panel_width)
                                          : transform_weights(graph, form, weights, panel_width);
  const Extent patches = shape[0] * ceil_div(height, patch) * ceil_div(width, patch);
  Values operands{input, panels};
  if (graph.estimate(patches) < many_patches) {
    operands.push_back(
        graph.add(operation(WinogradInput{number, position_stride(patches * shape[3])}), {input}));
  }
  const Shape result{shape[0], height, width, graph.shape(weights)[0]};
  return graph.add(operation(Winograd{target.isa.tile_rows, number, result, operands.size() == 3,
                                      variant.keeps_taps}),
                   operands);
}

}  // namespace vitrify::cpu
