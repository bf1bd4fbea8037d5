/* Whether a function has arguments on the stack, which a stub that wraps its calls would move away from it. */
#pragma once

#include "modules/image.h"

/** False only if that is ruled out: by its code and all that it jumps to, its debug information, or a caller.
 */
bool may_take_stack_arguments(struct image *image, struct remote_range function);
