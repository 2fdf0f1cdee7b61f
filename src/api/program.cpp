#include "program.h"

#include <algorithm>
#include <utility>

#include "errors.h"

using namespace vitrify;
using api::guard;
using api::non_null;

namespace {

vitrify_program* load(file::Archive archive, const vitrify_options& options) {
  const int threads = options.threads;
  return new vitrify_program{
      std::make_shared<const apps::Application>(archive.files),
      std::make_shared<deploy::Model>(std::move(archive), threads,
                                      options.device ? options.device : "cpu"),
      threads};
}

}  // namespace

const char* vitrify_version() { return VITRIFY_RELEASE; }

vitrify_error* vitrify_load(const char* path, const vitrify_options* options,
                            vitrify_program** program) {
  return guard([&] {
    *non_null(program, "program") = nullptr;
    const vitrify_options own = api::read_options(options);
    *program = load(deploy::open(non_null(path, "path")), own);
  });
}

vitrify_error* vitrify_load_bytes(const void* data, size_t size, const vitrify_options* options,
                                  vitrify_program** program) {
  return guard([&] {
    *non_null(program, "program") = nullptr;
    const vitrify_options own = api::read_options(options);
    const char* text = size > 0 ? static_cast<const char*>(non_null(data, "data")) : "";
    *program = load(file::read_archive(file::Bytes::copy({text, size})), own);
  });
}

void vitrify_program_free(vitrify_program* program) { delete program; }

size_t vitrify_input_count(const vitrify_program* program) {
  return program != nullptr ? program->inputs.size() : 0;
}

size_t vitrify_output_count(const vitrify_program* program) {
  return program != nullptr ? program->outputs.size() : 0;
}

const vitrify_port* vitrify_input(const vitrify_program* program, size_t position) {
  return program != nullptr ? program->inputs.find(position) : nullptr;
}

const vitrify_port* vitrify_output(const vitrify_program* program, size_t position) {
  return program != nullptr ? program->outputs.find(position) : nullptr;
}

vitrify_error* vitrify_output_shape(const vitrify_program* program, const vitrify_tensor* inputs,
                                    size_t input_count, size_t position, int64_t* shape) {
  return guard([&] {
    const deploy::Signature& signature = non_null(program, "program")->signature();
    require(position < signature.outputs().size(), "the program has no output {}, as it has {}",
            position, signature.outputs().size());
    const Integers sizes =
        signature.bind(api::views_of(inputs, input_count, "input", signature.inputs()));
    const Integers result = signature.output_shape(position, sizes);
    if (!result.empty()) std::ranges::copy(result, non_null(shape, "shape"));
  });
}

vitrify_error* vitrify_run(vitrify_program* program, const vitrify_tensor* inputs,
                           size_t input_count, const vitrify_tensor* outputs, size_t output_count,
                           const vitrify_options* options) {
  return guard([&] {
    const deploy::Signature& signature = non_null(program, "program")->signature();
    const std::vector<file::View> sources =
        api::views_of(inputs, input_count, "input", signature.inputs());
    const std::vector<file::View> targets =
        api::views_of(outputs, output_count, "output", signature.outputs());
    program->model->run(sources, targets, program->call_options(options));
  });
}

vitrify_error* vitrify_refit(vitrify_program* program, const char* const* names,
                             const vitrify_tensor* tensors, size_t count,
                             const vitrify_options* options) {
  return guard([&] {
    deploy::Model& model = *non_null(program, "program")->model;
    deploy::NamedViews views;
    for (size_t i = 0; i < count; ++i) {
      const char* name = non_null(names, "names")[i];
      require(name != nullptr, "the name of weight {} is NULL", i);
      file::View view = api::view_of(non_null(tensors, "tensors")[i], "weight", name);
      require(views.emplace(name, std::move(view)).second, "the weight '{}' is given twice", name);
    }
    model.refit(views, program->call_options(options).threads);
  });
}

vitrify_error* vitrify_reset_state(vitrify_program* program) {
  return guard([&] { non_null(program, "program")->model->reset_state(); });
}

vitrify_error* vitrify_seed(vitrify_program* program, uint64_t seed) {
  return guard([&] { non_null(program, "program")->model->seed(seed); });
}

const void* vitrify_file(const vitrify_program* program, const char* name, size_t* size) {
  if (program == nullptr || name == nullptr || size == nullptr) return nullptr;
  for (const auto& [own, bytes] : program->model->files()) {
    if (own != name) continue;
    *size = bytes.size();
    return *size > 0 ? static_cast<const void*>(bytes.data()) : "";
  }
  return nullptr;
}

size_t vitrify_entry_count(const vitrify_program* program) {
  return program != nullptr ? program->model->entries().size() : 0;
}

const char* vitrify_entry_name(const vitrify_program* program, size_t position) {
  return position < vitrify_entry_count(program) ? program->model->entries()[position].name.c_str()
                                                 : nullptr;
}

vitrify_error* vitrify_entry(const vitrify_program* program, const char* name,
                             vitrify_program** entry) {
  return guard([&] {
    *non_null(entry, "entry") = nullptr;
    const size_t position = non_null(program, "program")->model->find_entry(non_null(name, "name"));
    *entry = new vitrify_program{program->application, program->model, program->threads, position};
  });
}

vitrify_error* vitrify_session(const vitrify_program* program, vitrify_program** session) {
  return guard([&] {
    *non_null(session, "session") = nullptr;
    *session = new vitrify_program{non_null(program, "program")->application,
                                   program->model->session(), program->threads, program->entry};
  });
}
