#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "aten/arguments.h"

namespace vitrify::aten {

/// One entry for each result. An entry that is empty, or missing, is a result that is refused.
using Results = std::vector<std::optional<Tensor>>;
using Lowering = std::function<Results(const Site&)>;

/// The lowering of each operation, by its full name.
class Table {
 public:
  /// `names` are separated by spaces and spelled as in schemas: "relu add.Tensor prims::iota".
  ///
  /// `function` may take the `Site`, and then takes the leading arguments of the schema, as the
  /// types of arguments.h. It gives a `Tensor`, `Tensors` or `Results`. A float32 result is then
  /// rounded if a 16-bit float was traced.
  template <typename Function>
  void add(std::string_view names, Function function) {
    insert(names, bind(+function));
  }

  const std::map<std::string, Lowering>& entries() const { return entries_; }

 private:
  template <typename... Parameters>
  static auto read_all(const Site& site) {
    require(site.call.arguments.size() >= sizeof...(Parameters), "an argument is missing");
    [[maybe_unused]] auto next = site.call.arguments.begin();
    return std::tuple<std::decay_t<Parameters>...>{
        read(site, *next++, As<std::decay_t<Parameters>>{})...};
  }

  static Results as_results(const Tensor& tensor) { return {tensor}; }
  static Results as_results(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }
  static Results as_results(Results results) { return results; }

  template <typename Result, typename... Parameters>
  static Lowering bind(Result (*function)(Parameters...)) {
    return [function](const Site& site) {
      return as_results(std::apply(function, read_all<Parameters...>(site)));
    };
  }

  template <typename Result, typename... Parameters>
  static Lowering bind(Result (*function)(const Site&, Parameters...)) {
    return [function](const Site& site) {
      const auto call = [&](const auto&... arguments) { return function(site, arguments...); };
      return as_results(std::apply(call, read_all<Parameters...>(site)));
    };
  }

  void insert(std::string_view names, const Lowering& lowering);

  std::map<std::string, Lowering> entries_;
};

// One for each file of lowerings.
void add_activations(Table& table);
void add_arithmetic(Table& table);
void add_convolutions(Table& table);
void add_creation(Table& table);
void add_indexing(Table& table);
void add_joining(Table& table);
void add_logic(Table& table);
void add_normalization(Table& table);
void add_pooling(Table& table);
void add_products(Table& table);
void add_quantized(Table& table);
void add_recurrent(Table& table);
void add_reductions(Table& table);
void add_resampling(Table& table);
void add_scans(Table& table);
void add_scatters(Table& table);
void add_searches(Table& table);
void add_sorting(Table& table);
void add_views(Table& table);

}  // namespace vitrify::aten
