/* The C++ operators. They are probed only in an allocator: those of a C++ runtime call malloc() and free(). */
#include "allocators/entry_points.h"

// Also for the nothrow forms, which may share their code with the others or catch what those throw.
const struct signature sig_new = { { .arg_count = 1, .at_return = true, .may_throw = true, .size = ARG0 },
				   .operation = OP_ALLOC };

#define FORMS(name, signature)                                                                                 \
	{ name, signature }, { name "RKSt9nothrow_t", signature }, { name "St11align_val_t", signature },      \
	{                                                                                                      \
		name "St11align_val_tRKSt9nothrow_t", signature                                                \
	}

const struct entry_point cxx_operators[] = {
	FORMS("_Znwm", &sig_new),
	FORMS("_Znam", &sig_new),
	FORMS("_ZdlPv", &sig_free),
	FORMS("_ZdaPv", &sig_free),
	{ "_ZdlPvm", &sig_free },
	{ "_ZdaPvm", &sig_free },
	{ "_ZdlPvmSt11align_val_t", &sig_free },
	{ "_ZdaPvmSt11align_val_t", &sig_free },
	{},
};
