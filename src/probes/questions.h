/* What the recorder's threads wait for, and what they need of their process. */
#pragma once

#include "probes/engine.h"

/** Answers every thread that is waiting. */
bool questions_answer(struct probes *probes, GError **error);
/** Fails if the recorder could get a thread of the stopped @target killed. */
bool recorder_check_threads(const struct target *target, GError **error);
