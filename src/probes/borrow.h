/*
 * A return address in a stub has no CFI, which would abort a program that throws through it. So the stubs of
 * functions that may throw borrow the frame, and a no-op, of some function that has.
 */
#pragma once

#include "probes/engine.h"

/** The slow search, while the target runs. */
void borrow_find_frames(struct probes *probes, struct placement *placement);
/** Sets the frame that @placement uses, or leaves it unset if @probe can do without. */
bool borrow_take_frame(struct probes *probes, struct placement *placement, const struct probe *probe,
		       GError **error);
