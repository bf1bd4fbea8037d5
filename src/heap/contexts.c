/* Reads off a stack whose call it is: the application's, an allocator's, or part of another. */
#include "heap/model.h"

#include <string.h>

static void work_out(const struct heap *heap, uint32_t node, struct call_context *context)
{
	*context = (struct call_context){ .node = node };
	for (bool first = true; node != STACK_ROOT; first = false) {
		const struct stack_node *frame = stack_tree_node(&heap->stacks, node);
		const struct location *location = catalog_location(heap->catalog, frame->location);
		const struct signature *marked = location->marks ? signature_of(location->marks) : NULL;
		node = frame->parent;
		if (first)
			context->caller = *location;
		if (marked ? marked->pool : !location->in_allocator)
			continue;
		bool is_allocators = !marked || marked->operation < OP_MAP || marked->operation == OP_CONTROL;
		if (is_allocators && !context->owner)
			context->owner = location->module;
		if (marked && !context->inside)
			context->inside = marked;
		if (marked && is_allocators) {
			context->origin = marked;
			context->call = marked->spec.may_throw && g_str_has_prefix(location->call, "_Z")
						? "operator new"
						: location->call;
		}
		if (is_allocators)
			context->node = node;
	}
}

static const struct call_context *context_of(struct heap *heap, uint32_t node)
{
	struct call_context *context = g_hash_table_lookup(heap->contexts, GUINT_TO_POINTER(node));
	if (!context) {
		context = g_new(struct call_context, 1);
		work_out(heap, node, context);
		g_hash_table_insert(heap->contexts, GUINT_TO_POINTER(node), context);
	}
	return context;
}

bool heap_stack_is_applications(struct heap *heap, uint32_t node)
{
	return !context_of(heap, node)->owner && !context_of(heap, node)->inside;
}

bool context_interpret(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
		       uint32_t node)
{
	const struct call_context *context = context_of(heap, node);
	if (!heap->lookout)
		return !heap_stack_is_applications(heap, node);
	const struct owned_range *mapped = range_set_find(heap->extents.mapped, event->args[0]);
	const struct arena_history *arena = mapped ? mapped->owner : NULL;
	const struct extent_event base = { .ms = heap->now_ms,
					   .tid = thread_at(heap, lane->thread)->view.tid,
					   .allocator = arena ? arena->allocator : NULL,
					   .arena = arena ? arena->index : ARENA_UNKNOWN };
	return lookout_interpret(heap->lookout, event, context, base);
}
