#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "apps/generation.h"
#include "bindings.h"

namespace vitrify::bindings {

void bind_application(nb::module_& module) {
  using apps::Application;
  using apps::Piece;
  using apps::Request;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<text::Tokenizer>(module, "Tokenizer")
      .def(nb::init<std::string_view>(), Unlocked())
      .def("encode", &text::Tokenizer::encode, Unlocked())
      .def("decode",
           [](const text::Tokenizer& self, const Integers& tokens) { return self.decode(tokens); });

  nb::class_<Application>(module, "Application")
      .def(
          "__init__",
          [](Application* self, const deploy::Model& model) {
            new (self) Application(model.files());
          },
          Unlocked())
      .def_prop_ro("text_names", &Application::text_names)
      .def_prop_ro("generates", &Application::generates)
      .def("tokenize", &Application::tokenize, Unlocked());

  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("prompts", &Request::prompts)
      .def_rw("samples", &Request::samples)
      .def_rw("chat", &Request::is_chat)
      .def_rw("language", &Request::language)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("temperature", &Request::temperature)
      .def_rw("top_k", &Request::top_k)
      .def_rw("top_p", &Request::top_p)
      .def_rw("repetition_penalty", &Request::repetition_penalty)
      .def_rw("seed", &Request::seed)
      .def_rw("stop", &Request::stop)
      .def_rw("threads", &Request::threads);

  nb::class_<Piece>(module, "Piece")
      .def_ro("row", &Piece::row)
      .def_ro("token", &Piece::token)
      .def_ro("text", &Piece::text)
      .def_prop_ro("end", [](const Piece& self) { return static_cast<int>(self.end); });

  nb::class_<apps::Generation>(module, "Generation")
      .def(nb::init<deploy::Model&, const Application&, const Request&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), Unlocked())
      .def(
          "next", [](apps::Generation& generation) { return generation.next(); }, Unlocked())
      .def(
          "time_kernels",
          [](apps::Generation& generation) {
            std::vector<runtime::StepTime> times;
            generation.next(&times);
            double seconds = 0;
            for (const runtime::StepTime& step : times) seconds += step.seconds;
            return seconds;
          },
          Unlocked());
}

}  // namespace vitrify::bindings
