#pragma once

namespace vitrify {

/// From now on, the instructions of AMX that this processor refuses are decoded and carried out in
/// a handler of SIGILL, by Intel's manual. What a real processor would fault on ends the process.
void emulate_amx();

}  // namespace vitrify
