#pragma once

#include "codegen/body_emitter.h"
#include "cpu/emit/builder.h"
#include "cpu/schedule/kernel.h"

namespace vitrify::cpu {

using BodyEmitter = codegen::BodyEmitterFor<Builder, ScheduledKernel>;
using codegen::Shift;

}  // namespace vitrify::cpu
