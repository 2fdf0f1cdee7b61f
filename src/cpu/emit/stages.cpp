// A task of stages; cpu/schedule/stages.h has the vocabulary.
//
// A line buffer starts at the first line of the task that began the streak or, if it has no halo,
// at the first that this task makes. Its slot points so far before that, that a stage's indices
// hold.
//
//   for each stage
//     for each line of its footprint that lies within the image, and is not there yet
//       run the stage's own template

#include "codegen/arithmetic.h"
#include "cpu/emit/templates.h"

namespace vitrify::cpu {

using codegen::Value;

Extent emit_stages(BodyEmitter& emitter) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const std::map<int, Interval> intervals = task_intervals(emitter);
  const int images = kernel.loop(role::image).variable;
  const int lines = kernel.loop(role::line).variable;
  const Value task = intervals.at(lines).begin;
  const Value streak = codegen::min(builder.streak(), task) % kernel.longest_streak;
  const auto first_to_make = [&](const Footprint& footprint) {
    return task * footprint.step +
           select(equal(streak, 0), footprint.first, builder.index(footprint.first_new));
  };

  int64_t buffer_bytes = 0;
  for (const LineBuffer& buffer : kernel.line_buffers) {
    const Footprint& own = buffer.footprint;
    const Value first =
        buffer.has_halo ? (task - streak) * own.step + own.first : first_to_make(own);
    builder.place_in_scratch(buffer.slot,
                             builder.scratch(DType::U8, buffer_bytes) + first * -buffer.line_bytes);
    buffer_bytes += buffer.bytes(kernel.longest_streak);
  }
  builder.skip_scratch(buffer_bytes);

  Extent scratch_bytes;
  for (const ScheduledKernel& each : kernel.stages) {
    const Footprint& own = each.stage.footprint;
    const BodyEmitter image =
        BodyEmitter(builder, each, kernel.writes()).with(images, intervals.at(images).begin);
    builder.loop(codegen::max(first_to_make(own), 0),
                 codegen::min(task * own.step + own.end, each.stage.lines), 1,
                 [&](const Value& number) {
                   BodyEmitter line = image.with(lines, number);
                   scratch_bytes = max(scratch_bytes, emit_template(line));
                 });
  }
  return scratch_bytes + buffer_bytes;
}

}  // namespace vitrify::cpu
