// Pointwise activation functions.

#include <numbers>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

Tensor gelu(Promoted x, const std::string& approximation) {
  if (approximation == "none") return x * 0.5 * (1 + map(ElementOp::Erf, {x * (sqrt2 / 2)}));
  require(approximation == "tanh", "there is no approximation called {}", approximation);
  return x * 0.5 * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * (x * x * x))));
}

Tensor elu(const Tensor& x, double alpha, double scale, double input_scale) {
  support_only(is_float(x.dtype()), "the input must be a float");
  return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}

Tensor glu(Promoted x, int64_t dim) {
  const Extent half = floor_div(x.size(dim), 2);
  return x.slice(dim, 0, half) * sigmoid(x.slice(dim, half, half));
}

}  // namespace

void add_activations(Table& table) {
  table.add("relu", [](Promoted x) { return maximum(x, 0); });
  table.add("leaky_relu _prelu_kernel",
            [](Promoted x, Precise slope) { return where(x > 0, x, x * slope); });
  table.add("hardtanh", [](Promoted x, Stored low, Stored high) {
    return clamp(x, low.widen(), high.widen());
  });
  table.add("threshold", [](Promoted x, Precise threshold, Stored value) {
    return where(x <= threshold, value.widen(), x);
  });
  table.add("hardsigmoid", [](Promoted x) { return clamp(x + 3, 0, 6) * (1.0 / 6); });
  table.add("hardswish", [](Promoted x) { return x * (clamp(x + 3, 0, 6) * (1.0 / 6)); });
  table.add("hardshrink", [](Promoted x, Promoted bound) { return where(abs(x) <= bound, 0, x); });
  table.add("softshrink", [](Promoted x, Precise bound) {
    return where(abs(x) <= bound, 0, x - copy_sign(bound, x));
  });

  table.add("sigmoid", [](Promoted x) { return sigmoid(x); });
  table.add("silu", [](Promoted x) { return x / (1 + exp(-x)); });
  table.add("gelu", gelu);
  table.add("glu", glu);
  table.add("mish", [](Promoted x) { return x * tanh(log1p(exp(x))); });
  table.add("softplus", [](Promoted x, Precise beta, Precise threshold) {
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
  });
  table.add("log_sigmoid_forward", [](Promoted x) { return minimum(x, 0) - log1p(exp(-abs(x))); });
  table.add("elu", [](Promoted x, double alpha, double scale, double input_scale) {
    return elu(x, alpha, scale, input_scale);
  });
  table.add("celu", [](Promoted x, double alpha) {
    require(alpha != 0, "alpha is zero");
    return elu(x, alpha, 1, 1 / alpha);
  });
  table.add("rrelu_with_noise_functional",
            [](Promoted x, Tensor noise, double lower, double upper, bool training) {
              support_only(!training, "random numbers come from PyTorch");
              return Tensors{where(x > 0, x, x * ((lower + upper) / 2)), noise};
            });
  table.add("native_dropout", [](Tensor x, Ignored /*p*/, std::optional<bool> training) {
    support_only(training == false, "random numbers come from PyTorch");
    return Tensors{x, Operand(true).to(x.graph(), DType::Bool).broadcast(x.shape())};
  });
}

}  // namespace vitrify::aten
