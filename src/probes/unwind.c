#include "probes/unwind.h"

#include "modules/stack_args.h"

#include <string.h>

enum {
	WINDOW_BYTES = 4 * ARCH_PAGE_BYTES,
	MAX_HIDDEN_FRAMES = 1024,
	MAX_EXIT_FRAMES = 4,
	MAX_RULE_OFFSET = 1 << 26
};

/** Marks the key of a pc at which a signal struck, which is no return address. */
static constexpr uint64_t exact_bit = 1ULL << 63;

enum role {
	ROLE_ORDINARY,
	ROLE_GUESSED,       /* nothing is known of it, and its rule assumes a frame pointer */
	ROLE_SIGNAL_RETURN, /* the frame above it was interrupted */
	ROLE_OWN,
	ROLE_RETURN_POINT,
	ROLE_NOT_CODE,
};

struct known_pc {
	struct frame_rule rule;
	const struct loaded_module *module; /* of a return point: the thrower's */
	uint32_t location;
	uint8_t role;
	uint8_t nesting; /* of a return point */
	bool plumbing;
	bool watched;
	bool passes_little;
	bool has_gone; /* it was generated code when its stack was copied */
};

struct unwinder {
	struct target *target;
	struct space *space;
	struct catalog *catalog;
	struct unwinder_client client;
	GHashTable *known; /* pc to struct known_pc */
	GArray *own_code;
	remote_addr newest_pc, learnt_to; /* of the last walk that has met a new one, and of the one before */
	struct remote_range window;
	const uint8_t *copy; /* of the window; NULL if that is in @window_bytes, and can move */
	uint8_t window_bytes[WINDOW_BYTES];
	struct unwound_stack stack;
};

struct unwinder *unwinder_new(struct target *target, struct space *space, struct catalog *catalog,
			      const struct unwinder_client *client)
{
	struct unwinder *unwinder = g_new(struct unwinder, 1);
	unwinder->target = target;
	unwinder->space = space;
	unwinder->catalog = catalog;
	unwinder->client = *client;
	unwinder->known = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	unwinder->own_code = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	return unwinder;
}

void unwinder_free(struct unwinder *unwinder)
{
	if (!unwinder)
		return;
	g_hash_table_destroy(unwinder->known);
	g_array_unref(unwinder->own_code);
	g_free(unwinder);
}

static bool any_contains(const GArray *ranges, remote_addr address)
{
	for (guint i = 0; i < ranges->len; i++)
		if (range_contains(g_array_index(ranges, struct remote_range, i), address))
			return true;
	return false;
}

static enum rule_kind plain_rule_kind(const struct known_pc *known)
{
	const struct frame_rule *rule = &known->rule;
	int32_t fp_at = rule->saved_at[ARCH_KEPT_FP];
	// The frame pointer must be saved inside the frame, and by every frame that depends on it.
	if (rule->cfa_offset < 8 || rule->cfa_offset >= MAX_RULE_OFFSET || fp_at % 8 != 0 || fp_at > 0 ||
	    fp_at < -8 * UINT8_MAX || -fp_at > rule->cfa_offset)
		return RULE_ASK;
	if (rule->cfa_register == ARCH_DWARF_SP)
		return RULE_FROM_SP;
	if (rule->cfa_register != ARCH_DWARF_FP || fp_at == 0)
		return RULE_ASK;
	return known->role == ROLE_GUESSED ? RULE_GUESS : RULE_FROM_FP;
}

static union recorder_rule compile(const struct known_pc *known)
{
	const struct frame_rule *from = &known->rule;
	union recorder_rule rule = { .location = known->location,
				     .kind = RULE_ASK,
				     .plumbing = known->plumbing,
				     .passes_little = known->passes_little };
	if (known->role == ROLE_OWN || known->role == ROLE_SIGNAL_RETURN || known->watched) {
		rule.kind = RULE_ASK;
	} else if (from->shape == FRAME_OUTERMOST) {
		rule.kind = RULE_OUTERMOST;
	} else if (from->shape == FRAME_REALIGNED && from->cfa_offset < 0 &&
		   from->cfa_offset > -MAX_RULE_OFFSET) {
		rule.kind = RULE_REALIGNED;
		rule.offset = (uint32_t)-from->cfa_offset;
	} else if (from->shape == FRAME_PLAIN) {
		rule.kind = plain_rule_kind(known);
		rule.offset = (uint32_t)from->cfa_offset;
		rule.fp_words = (uint8_t)(-from->saved_at[ARCH_KEPT_FP] / 8);
	}
	if (known->role == ROLE_RETURN_POINT && known->nesting != NESTING_SHOWS)
		rule.kind = known->nesting == NESTING_RESETS ? RULE_CALLBACK
			    : known->module                  ? RULE_THROWING_STUB
							     : RULE_STUB;
	return rule;
}

static const struct known_pc *remember(struct unwinder *unwinder, uint64_t key, const struct known_pc *known)
{
	struct known_pc *kept = g_memdup2(known, sizeof *known);
	g_hash_table_insert(unwinder->known, GSIZE_TO_POINTER(key), kept);
	if (unwinder->client.rule_changed && key && !(key & exact_bit))
		unwinder->client.rule_changed(unwinder->client.data, key, compile(kept));
	return kept;
}

void unwinder_add_own_code(struct unwinder *unwinder, struct remote_range code)
{
	g_array_append_val(unwinder->own_code, code);
}

void unwinder_add_return_point(struct unwinder *unwinder, remote_addr pc, const struct arch_stub *stub,
			       struct enclosure enclosure)
{
	const struct arch_borrowed_frame *frame = &stub->borrowed;
	bool varies = stub->wrapping == ARCH_WRAP_PASSING;
	struct known_pc known = {
		.rule = { .shape = FRAME_PLAIN,
			  .cfa_register = varies ? ARCH_DWARF_FP : ARCH_DWARF_SP,
			  .cfa_offset = varies ? 16 : (int32_t)frame->frame_bytes },
		.module = enclosure.thrower,
		.location = enclosure.marker,
		.nesting = enclosure.nesting,
		.role = ROLE_RETURN_POINT,
	};
	memcpy(known.rule.saved_at, frame->saved_at, sizeof frame->saved_at);
	remember(unwinder, pc, &known);
}

void unwinder_forget(struct unwinder *unwinder, struct remote_range range)
{
	GHashTableIter iter;
	g_hash_table_iter_init(&iter, unwinder->known);
	for (void *key; g_hash_table_iter_next(&iter, &key, NULL);) {
		remote_addr pc = GPOINTER_TO_SIZE(key) & ~exact_bit;
		if (!range_contains(range, pc))
			continue;
		g_hash_table_iter_remove(&iter);
		if (unwinder->client.rule_changed)
			unwinder->client.rule_changed(unwinder->client.data, pc,
						      (union recorder_rule){ .kind = RULE_ASK });
	}
	for (guint i = unwinder->own_code->len; i-- > 0;)
		if (range_contains(range, g_array_index(unwinder->own_code, struct remote_range, i).start))
			g_array_remove_index_fast(unwinder->own_code, i);
}

static bool derive_rule(struct unwinder *unwinder, remote_addr pc, bool after_call,
			struct remote_range function, struct frame_rule *rule)
{
	struct arch_derived_frame frame;
	if (!arch_derive_frame(space_read_code, unwinder->space, pc, after_call, function, &frame) ||
	    frame.cfa_offset <= 0 || frame.cfa_offset >= MAX_RULE_OFFSET)
		return false;
	*rule = (struct frame_rule){
		FRAME_PLAIN, frame.from_fp ? ARCH_DWARF_FP : ARCH_DWARF_SP, (int32_t)frame.cfa_offset, {}
	};
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		rule->saved_at[i] = (int32_t)frame.saved_at[i];
	return true;
}

static void guess_rule(struct known_pc *known)
{
	known->role = ROLE_GUESSED;
	known->rule = (struct frame_rule){ FRAME_PLAIN, ARCH_DWARF_FP, 16, { [ARCH_KEPT_FP] = -16 } };
}

/** Returns false if @pc is not a place to which anything would return. */
static bool learn_without_cfi(struct unwinder *unwinder, remote_addr pc, bool exact,
			      const struct survey *survey, struct known_pc *known)
{
	const struct loaded_module *module = known->module;
	enum arch_call_kind call =
		exact ? ARCH_CALL_FIXED : arch_call_before(space_read_code, unwinder->space, pc);
	const struct symbol *symbol = image_function_at(module->image, pc - !exact - module->bias);
	struct remote_range function = {};
	if (symbol)
		function = (struct remote_range){ symbol->range.start + module->bias,
						  symbol->range.end + module->bias };
	if (call != ARCH_CALL_NONE && derive_rule(unwinder, pc, !exact, function, &known->rule))
		return true;
	// musl calls main() and each thread's function through a pointer, from code that never returns. glibc's
	// loader has CFI for all but its entry point.
	if (survey->is_libc ? call == ARCH_CALL_COMPUTED : module->is_interpreter && call == ARCH_CALL_FIXED)
		known->rule.shape = FRAME_OUTERMOST;
	else
		guess_rule(known);
	// Code that a JIT ships inside its own file may push its return addresses.
	return call != ARCH_CALL_NONE || symbol;
}

static bool learn_in_module(struct unwinder *unwinder, remote_addr pc, bool exact, struct known_pc *known,
			    struct location *location)
{
	const struct loaded_module *module = known->module;
	const struct survey *survey = unwinder->client.survey_of(unwinder->client.data, module);
	if (!exact && arch_is_signal_return(space_read_code, unwinder->space, pc)) {
		known->role = ROLE_SIGNAL_RETURN;
		*location = (struct location){ .module = module->module,
					       .address = pc - module->bias,
					       .ends_handler = true };
		return true;
	}
	remote_addr address = pc - !exact - module->bias;
	known->plumbing = any_contains(survey->plumbing, address);
	*location = (struct location){ .module = module->module,
				       .address = address,
				       .in_allocator = known->plumbing || survey->is_only_allocator };
	known->rule = cfi_rule(module->image, address);
	if (known->rule.shape != FRAME_UNKNOWN)
		return true;
	// makecontext() has a coroutine return to the first instruction of a function.
	if (!exact && survey->is_libc &&
	    arch_call_before(space_read_code, unwinder->space, pc) == ARCH_CALL_NONE &&
	    cfi_rule(module->image, address + 1).shape != FRAME_UNKNOWN) {
		location->address++;
		known->rule.shape = FRAME_OUTERMOST;
		return true;
	}
	return learn_without_cfi(unwinder, pc, exact, survey, known);
}

static bool is_executable(const struct unwinder *unwinder, remote_addr pc)
{
	const struct mapping *row = maps_find(space_maps(unwinder->space), pc);
	return row && row->executable;
}

static bool is_plain_data(const struct unwinder *unwinder, remote_addr pc)
{
	const struct mapping *row = maps_find(space_maps(unwinder->space), pc);
	return row && row->readable && (row->path[0] == '[' || space_module_at(unwinder->space, pc));
}

/** The mappings are read again unless @pc is in one that cannot have changed, or cannot be read at all. */
static bool is_code(struct unwinder *unwinder, remote_addr pc)
{
	if (is_executable(unwinder, pc))
		return true;
	return !is_plain_data(unwinder, pc) && target_state(unwinder->target) == TARGET_ALIVE &&
	       target_can_read(unwinder->target, (struct remote_range){ pc, pc + 1 }) &&
	       space_refresh(unwinder->space, NULL) && is_executable(unwinder, pc);
}

/** With @is_trusted, no guess has led to @pc. */
static const struct known_pc *learn(struct unwinder *unwinder, remote_addr pc, bool exact, bool is_trusted)
{
	static const struct known_pc not_code = { .rule.shape = FRAME_OUTERMOST,
						  .location = LOCATION_UNWINDING_FAILED,
						  .role = ROLE_NOT_CODE };
	if (pc & exact_bit)
		return &not_code;
	uint64_t key = exact ? pc | exact_bit : pc;
	const struct known_pc *found = g_hash_table_lookup(unwinder->known, GSIZE_TO_POINTER(key));
	if (found)
		return found;

	struct known_pc known = {};
	if (any_contains(unwinder->own_code, pc)) {
		known.role = ROLE_OWN;
		derive_rule(unwinder, pc, false, (struct remote_range){}, &known.rule);
		return remember(unwinder, key, &known);
	}
	// Generated code may have been unmapped, or made writable, since the copy was taken.
	if (!is_code(unwinder, pc - !exact)) {
		known.has_gone =
			unwinder->copy && is_trusted && pc > ARCH_PAGE_BYTES && !is_plain_data(unwinder, pc);
		if (!known.has_gone)
			return unwinder->copy ? &not_code : remember(unwinder, key, &not_code);
	}
	struct location location = { .address = pc - !exact };
	known.module = space_module_at(unwinder->space, pc - !exact);
	if (!known.module) {
		location.module = space_generated_code(unwinder->space);
		guess_rule(&known);
	} else if (!learn_in_module(unwinder, pc, exact, &known, &location)) {
		return remember(unwinder, key, &not_code);
	}
	unwinder->newest_pc = exact ? 0 : pc;
	known.location = catalog_intern(unwinder->catalog, location);
	known.watched = unwinder->client.is_watched(unwinder->client.data, &location);
	return known.location ? remember(unwinder, key, &known) : &not_code;
}

void unwinder_learn_ahead(struct unwinder *unwinder)
{
	enum { NEAR_BYTES = 1024, AHEAD_CALLS = 32 };
	remote_addr pc = unwinder->newest_pc;
	const struct loaded_module *module = pc > unwinder->learnt_to && pc - unwinder->learnt_to < NEAR_BYTES
						     ? space_module_at(unwinder->space, pc)
						     : NULL;
	for (int calls = 0; module && calls < AHEAD_CALLS; calls++) {
		remote_addr start = pc - module->bias;
		struct arch_code code =
			image_code(module->image, (struct remote_range){ start, start + NEAR_BYTES });
		remote_addr next = arch_next_return_address(&code);
		if (!next)
			break;
		learn(unwinder, pc = next + module->bias, false, true);
	}
	unwinder->learnt_to = pc;
}

bool unwinder_call_passes_little(struct unwinder *unwinder, remote_addr pc)
{
	unwinder->copy = NULL;
	struct known_pc known = *learn(unwinder, pc, false, true);
	if (known.passes_little)
		return true;
	known.passes_little =
		known.module && known.role != ROLE_RETURN_POINT &&
		stack_args_of_call_fit(known.module->image, pc - known.module->bias, RECORDER_MAX_COPY_BYTES);
	return known.passes_little && remember(unwinder, pc, &known);
}

static bool read_word(void *data, remote_addr address, uint64_t *word)
{
	struct unwinder *unwinder = data;
	struct remote_range *window = &unwinder->window;
	if (!range_contains(*window, address) || window->end - address < sizeof *word) {
		if (unwinder->copy)
			return false;
		// A frame's saved registers lie a little below its return address.
		remote_addr start = MAX(align_down(address, ARCH_PAGE_BYTES), align_down(address, 256) - 256);
		*window = (struct remote_range){ start, start + target_read_some(unwinder->target, start,
										 unwinder->window_bytes,
										 WINDOW_BYTES) };
		if (!range_contains(*window, address) || window->end - address < sizeof *word)
			return false;
	}
	memcpy(word, (unwinder->copy ? unwinder->copy : unwinder->window_bytes) + (address - window->start),
	       sizeof *word);
	return true;
}

struct walk {
	uint64_t regs[ARCH_DWARF_REGS];
	bool exact;
	bool past_signal;
	bool has_guessed;   /* at its last step */
	bool counts_anyway; /* no call that is still to be met can hide it */
	bool inner;
	/* Of the frames so far: whether all are in one module, and call nothing through a pointer. */
	const struct loaded_module *only_module;
	bool varied;
};

static bool step_plain(struct unwinder *unwinder, const struct frame_rule *rule, uint64_t *regs)
{
	remote_addr cfa = regs[rule->cfa_register] + (uint64_t)rule->cfa_offset;
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		if (rule->saved_at[i] &&
		    !read_word(unwinder, cfa + (uint64_t)rule->saved_at[i], &regs[arch_kept_regs[i]]))
			return false;
	regs[ARCH_DWARF_SP] = cfa;
	return read_word(unwinder, cfa - 8, &regs[ARCH_DWARF_PC]);
}

static bool step_signal(struct unwinder *unwinder, uint64_t *regs)
{
	remote_addr context = regs[ARCH_DWARF_SP];
	for (size_t i = 0; i < ARCH_DWARF_REGS; i++)
		if (!read_word(unwinder, context + arch_signal_reg_offsets[i], &regs[i]))
			return false;
	return true;
}

static bool step(struct unwinder *unwinder, const struct known_pc *known, struct walk *walk)
{
	uint64_t *regs = walk->regs;
	remote_addr sp = regs[ARCH_DWARF_SP];
	remote_addr address = regs[ARCH_DWARF_PC] - !walk->exact;
	bool moved = false;
	walk->exact = known->role == ROLE_SIGNAL_RETURN;
	if (known->role == ROLE_SIGNAL_RETURN)
		moved = step_signal(unwinder, regs);
	else if (known->rule.shape == FRAME_PLAIN)
		moved = step_plain(unwinder, &known->rule, regs) && regs[ARCH_DWARF_SP] > sp;
	else if (known->module && known->rule.shape != FRAME_UNKNOWN)
		moved = cfi_step(known->module->image, address - known->module->bias, read_word, unwinder, regs,
				 &walk->exact);
	walk->has_guessed = known->role == ROLE_GUESSED && !known->has_gone;
	walk->past_signal |= walk->exact;
	walk->counts_anyway |= walk->exact;
	return moved;
}

/** Whether the call being walked belongs to the probed call that it has come to. */
static bool is_hidden_by(struct unwinder *unwinder, const struct walk *walk, struct enclosure call)
{
	const struct unwound_stack *stack = &unwinder->stack;
	if (walk->counts_anyway || call.nesting != NESTING_HIDES)
		return false;
	if (!call.thrower || stack->count == 0)
		return true;
	// An allocator's own retry is a few direct calls within it. A new_handler is called through a pointer.
	if (walk->varied || walk->only_module != call.thrower || stack->count > G_N_ELEMENTS(stack->pcs))
		return false;
	for (uint32_t i = 0; i < stack->count; i++)
		if (arch_call_before(space_read_code, unwinder->space, stack->pcs[i]) != ARCH_CALL_FIXED)
			return false;
	return true;
}

static void add_location(struct unwound_stack *stack, const struct walk *walk, uint32_t location)
{
	if (stack->count < G_N_ELEMENTS(stack->pcs))
		stack->pcs[stack->count] = walk->regs[ARCH_DWARF_PC];
	if (stack->count < RECORDER_MAX_FRAMES)
		stack->locations[stack->count++] = location;
}

static void leave_call(struct unwinder *unwinder, struct walk *walk, struct enclosure call)
{
	unwinder->stack.nested |= is_hidden_by(unwinder, walk, call);
	walk->counts_anyway |= call.nesting == NESTING_RESETS;
	walk->varied = true;
	add_location(&unwinder->stack, walk, call.marker);
}

/** There are several where one has ended in a jump to the next. */
static void leave_open_calls(struct unwinder *unwinder, struct walk *walk, const struct unwind_start *start)
{
	for (size_t i = start->open_call_count; i-- > 0;) {
		const struct open_call *call = &start->open_calls[i];
		if (call->caller_sp != walk->regs[ARCH_DWARF_SP] || call->on_stack != walk->regs[ARCH_DWARF_PC])
			continue;
		walk->regs[ARCH_DWARF_PC] = call->return_address;
		leave_call(unwinder, walk, call->enclosure);
	}
}

static void add_frame(struct unwinder *unwinder, struct walk *walk, const struct known_pc *known)
{
	struct unwound_stack *stack = &unwinder->stack;
	if (known->role == ROLE_RETURN_POINT) {
		leave_call(unwinder, walk,
			   (struct enclosure){ known->location, known->nesting, known->module });
	} else if (known->role != ROLE_OWN && (stack->count > 0 || !known->plumbing || walk->inner)) {
		walk->varied |= stack->count > 0 && known->module != walk->only_module;
		walk->only_module = known->module;
		stack->watched |= known->watched;
		add_location(stack, walk, known->location);
	}
}

const struct unwound_stack *unwinder_walk(struct unwinder *unwinder, const struct unwind_start *start)
{
	struct unwound_stack *stack = &unwinder->stack;
	struct walk walk = {
		.regs = { [ARCH_DWARF_SP] = start->caller_sp, [ARCH_DWARF_PC] = start->return_address },
		.counts_anyway = start->inner,
		.inner = start->inner,
	};
	arch_kept_to_dwarf(&start->kept, walk.regs);
	unwinder->window = start->copied;
	unwinder->copy = start->copy;
	stack->count = 0;
	stack->nested = stack->watched = false;
	stack->top = start->caller_sp;
	stack->first_frame_end = 0;
	uint32_t ending = LOCATION_UNWINDING_FAILED;
	bool going =
		start->return_address || read_word(unwinder, start->caller_sp - 8, &walk.regs[ARCH_DWARF_PC]);
	for (int steps = 0; going && steps < RECORDER_MAX_FRAMES + MAX_HIDDEN_FRAMES; steps++) {
		if (!walk.past_signal)
			stack->top = MAX(stack->top, walk.regs[ARCH_DWARF_SP]);
		leave_open_calls(unwinder, &walk, start);
		if (stack->nested)
			return stack;
		if (stack->count == RECORDER_MAX_FRAMES) {
			ending = LOCATION_TOO_DEEP;
			break;
		}
		const struct known_pc *known =
			learn(unwinder, walk.regs[ARCH_DWARF_PC], walk.exact, !walk.has_guessed);
		add_frame(unwinder, &walk, known);
		if (stack->nested || known->rule.shape == FRAME_OUTERMOST ||
		    (start->frame_limit && stack->count >= start->frame_limit))
			return stack;
		going = step(unwinder, known, &walk);
		if (going && steps == 0)
			stack->first_frame_end = walk.regs[ARCH_DWARF_SP] - sizeof(remote_addr);
	}
	stack->locations[stack->count++] = ending;
	return stack;
}

bool unwinder_caller_of_exit(struct unwinder *unwinder, const struct arch_regs *regs,
			     uint64_t caller[ARCH_DWARF_REGS])
{
	static const char *const exits[] = { "exit", "_exit", "_Exit", "quick_exit" };
	struct walk walk = { .exact = true };
	arch_regs_to_dwarf(regs, walk.regs);
	unwinder->window = (struct remote_range){};
	unwinder->copy = NULL;
	bool found = false;
	for (int depth = 0; depth < MAX_EXIT_FRAMES; depth++) {
		const struct known_pc *known =
			learn(unwinder, walk.regs[ARCH_DWARF_PC], walk.exact, !walk.has_guessed);
		const struct symbol *symbol =
			known->module ? image_function_at(known->module->image, walk.regs[ARCH_DWARF_PC] -
											!walk.exact -
											known->module->bias)
				      : NULL;
		if (known->rule.shape == FRAME_OUTERMOST || !step(unwinder, known, &walk))
			break;
		for (size_t i = 0; symbol && i < G_N_ELEMENTS(exits); i++) {
			if (symbol_is(symbol, exits[i])) {
				memcpy(caller, walk.regs, sizeof walk.regs);
				found = true;
			}
		}
	}
	return found;
}
