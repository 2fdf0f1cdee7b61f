#include <utility>

#include "errors.h"
#include "program.h"

using namespace vitrify;
using api::guard;
using api::non_null;

struct vitrify_tensors {
  explicit vitrify_tensors(std::vector<file::Array> given) : arrays(std::move(given)) {
    for (const file::Array& array : arrays) {
      views.push_back({array.view().data, api::to_c(array.dtype),
                       static_cast<int32_t>(array.shape.size()), array.shape.data(), nullptr});
    }
  }

  std::vector<file::Array> arrays;
  std::vector<vitrify_tensor> views;
};

size_t vitrify_tensors_count(const vitrify_tensors* tensors) {
  return tensors != nullptr ? tensors->views.size() : 0;
}

const vitrify_tensor* vitrify_tensors_data(const vitrify_tensors* tensors) {
  return tensors != nullptr ? tensors->views.data() : nullptr;
}

void vitrify_tensors_free(vitrify_tensors* tensors) { delete tensors; }

vitrify_error* vitrify_call(vitrify_program* program, const vitrify_tensor* inputs,
                            size_t input_count, const vitrify_options* options,
                            vitrify_tensors** outputs) {
  return guard([&] {
    *non_null(outputs, "outputs") = nullptr;
    const std::vector<file::View> sources = api::views_of(
        inputs, input_count, "input", non_null(program, "program")->signature().inputs());
    *outputs = new vitrify_tensors(program->model->call(sources, program->call_options(options)));
  });
}

vitrify_error* vitrify_tokenize(const vitrify_program* program, const char* const* names,
                                const char* const* texts, size_t count, vitrify_tensors** inputs) {
  return guard([&] {
    *non_null(inputs, "inputs") = nullptr;
    const apps::Application& application = *non_null(program, "program")->application;
    apps::Texts named;
    for (size_t i = 0; i < count; ++i) {
      const bool has_name = names != nullptr && names[i] != nullptr;
      named[has_name ? names[i] : application.first_text()].emplace_back(
          non_null(non_null(texts, "texts")[i], "text"));
    }
    const deploy::Arrays made = application.tokenize(named);
    std::vector<file::Array> arrays;
    for (const deploy::Port& port : program->signature().inputs()) {
      if (made.contains(port.name)) arrays.push_back(made.at(port.name));
    }
    *inputs = new vitrify_tensors(std::move(arrays));
  });
}
