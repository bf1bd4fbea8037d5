#include "probes/channel.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static const uint8_t recorder_image[] = {
#embed "recorder.bin"
};

/* The target's view. The memory file has the same offsets; the code and the gate are mapped over it. */
enum {
	CODE_AT = JOURNAL_BYTES,
	GATE_AT = CODE_AT + RECORDER_CODE_BYTES,
	SHARED_AT = GATE_AT + ARCH_PAGE_BYTES,
};

enum { SPARE_SLOTS = 3, MAX_STACK_PAGES = 256 };

struct view {
	void *start;
	size_t size_bytes;
};

struct channel {
	int fd;
	remote_addr base;
	struct recorder_shared *shared;
	struct robust_list *robust_entry; /* in a private page just before @shared */
	GArray *views;
	GArray *slots;
	uint64_t file_bytes;
	remote_addr file_end; /* where the target has the end of the file */
	enum recorder_stamps stamps;
	uint32_t heartbeat;

	struct recorder_rule_entry *rules; /* a copy of the table, which the target cannot touch */
	uint32_t rule_capacity, rules_used;
	GTree *stacks; /* what channel_allow_stack() has allowed: pages, to the end of what they may read */
};

/** The kernel walks this when the tracing thread dies, and clears the thread's id from each word. */
static struct robust_list_head robust_head = { { &robust_head.list },
					       ARCH_PAGE_BYTES + offsetof(struct recorder_shared, owner),
					       NULL };

static uint64_t ring_bytes_of(uint32_t index)
{
	return index == 0 ? 4 << 20 : index < 16 ? 1 << 20 : index < 128 ? 256 << 10 : 64 << 10;
}

static uint64_t slot_bytes_of(uint32_t index)
{
	return align_up(sizeof(struct recorder_slot) + ring_bytes_of(index) + RECORDER_MAX_EVENT_BYTES,
			ARCH_PAGE_BYTES);
}

static uint64_t bytes_of_slots(uint32_t from, uint32_t to)
{
	uint64_t total = 0;
	for (uint32_t index = from; index < to; index++)
		total += slot_bytes_of(index);
	return total;
}

/** Lengthens the file and maps the new part, behind a private page. */
static uint8_t *extend_file(struct channel *channel, uint64_t size_bytes, GError **error)
{
	struct view view = { .size_bytes = ARCH_PAGE_BYTES + size_bytes };
	view.start = mmap(NULL, view.size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (view.start != MAP_FAILED) {
		g_array_append_val(channel->views, view);
		uint8_t *start = (uint8_t *)view.start + ARCH_PAGE_BYTES;
		if (ftruncate(channel->fd, (off_t)(channel->file_bytes + size_bytes)) == 0 &&
		    // NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): no caller adds 0 bytes.
		    mmap(start, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, channel->fd,
			 (off_t)channel->file_bytes) != MAP_FAILED) {
			channel->file_bytes += size_bytes;
			return start;
		}
	}
	fail_with_errno(error, "cannot make %lu MiB of shared memory",
			(channel->file_bytes + size_bytes) >> 20);
	return NULL;
}

static void wake_unseated(const struct channel *channel)
{
	syscall(SYS_futex, &channel->shared->slot_count, FUTEX_WAKE, INT_MAX);
}

static void seat_slots(struct channel *channel, uint32_t count, uint8_t *local, remote_addr remote)
{
	for (uint32_t index = channel->slots->len; index < count; index++) {
		struct channel_slot seat = { (void *)local, ring_bytes_of(index) };
		seat.slot->ring_mask = seat.ring_bytes - 1;
		seat.slot->index = index;
		channel->shared->seats[index].slot = remote;
		g_array_append_val(channel->slots, seat);
		local += slot_bytes_of(index);
		remote += slot_bytes_of(index);
	}
	channel->file_end = remote;
	channel->shared->slot_count = count;
	wake_unseated(channel);
}

static bool call(struct injection *injection, const char *name, struct arch_syscall made, GError **error)
{
	return injection_call(injection, name, made, NULL, error);
}

static bool map_into_target(struct channel *channel, struct target *target, struct injection *injection, int fd,
			    struct changes *made, GError **error)
{
	const uint64_t no_fd = (uint64_t)-1, file = (uint64_t)fd;
	const uint64_t anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, writable = PROT_READ | PROT_WRITE;
	const struct arch_syscall reserve = { SYS_mmap,
					      { 0, channel->file_bytes, PROT_READ, MAP_PRIVATE, file } };
	if (!injection_call(injection, "mmap", reserve, &channel->base, error)) {
		g_prefix_error(error,
			       "jump probes need %lu MiB within the target's limits on address space and "
			       "locked memory (--probes=break needs none): ",
			       channel->file_bytes >> 20);
		return false;
	}
	remote_addr base = channel->base;
	uint64_t shared_bytes = channel->file_bytes - SHARED_AT;
	const uint64_t gate = 1;
	if (!changes_note_mapping(made, target, CHANGE_DATA,
				  (struct remote_range){ base, base + channel->file_bytes }, error) ||
	    !changes_note_mapping(made, target, CHANGE_CODE, channel_code(channel), error) ||
	    !changes_start_journal(made, target, base, error))
		return false;
	if (!call(injection, "mmap",
		  (struct arch_syscall){
			  SYS_mmap,
			  { base + CODE_AT, RECORDER_CODE_BYTES, PROT_READ | PROT_EXEC, anonymous, no_fd } },
		  error)) {
		g_prefix_error(error, "cannot map code for jump probes (--probes=break needs none): ");
		return false;
	}
	return call(injection, "mmap",
		    (struct arch_syscall){ SYS_mmap,
					   { base + GATE_AT, ARCH_PAGE_BYTES, writable, anonymous, no_fd } },
		    error) &&
	       call(injection, "madvise",
		    (struct arch_syscall){ SYS_madvise, { base + GATE_AT, ARCH_PAGE_BYTES, MADV_WIPEONFORK } },
		    error) &&
	       call(injection, "mmap",
		    (struct arch_syscall){ SYS_mmap,
					   { base + SHARED_AT, shared_bytes, writable, MAP_SHARED | MAP_FIXED,
					     file, SHARED_AT } },
		    error) &&
	       call(injection, "madvise",
		    (struct arch_syscall){ SYS_madvise, { base + SHARED_AT, shared_bytes, MADV_DONTDUMP } },
		    error) &&
	       target_write(target, base + CODE_AT, recorder_image, sizeof recorder_image, error) &&
	       target_write(target, base + GATE_AT, &gate, sizeof gate, error);
}

/** The counter orders events across processors only if the kernel trusts it too, and the target may read it. */
static enum recorder_stamps choose_stamps(const struct channel *channel, const struct target *target,
					  struct injection *injection)
{
	g_autofree char *source = NULL;
	g_file_get_contents("/sys/devices/system/clocksource/clocksource0/current_clocksource", &source, NULL,
			    NULL);
	remote_addr answer_at = channel->base + GATE_AT + sizeof(remote_addr);
	int mode = 0;
	bool usable =
		g_strcmp0(source, "tsc\n") == 0 &&
		call(injection, "prctl", (struct arch_syscall){ SYS_prctl, { PR_GET_TSC, answer_at } }, NULL) &&
		target_read(target, answer_at, &mode, sizeof mode, NULL) && mode == PR_TSC_ENABLE;
	return usable ? STAMPS_CLOCK : STAMPS_COUNTER;
}

static void switch_on(struct channel *channel, const struct target *target)
{
	struct recorder_shared *shared = channel->shared;
	shared->stamps_with_threads = channel->stamps;
	shared->keyed_by_tid = !arch_thread_pointer_is_readable() || target_shares_thread_pointers(target);
	shared->epoch = 1;
	shared->rule_count = channel->rule_capacity;
	channel_beat(channel);

	// This takes the place of libc's list, which memspy has no use for.
	channel->robust_entry = (void *)((uint8_t *)shared - ARCH_PAGE_BYTES);
	channel->robust_entry->next = robust_head.list.next;
	atomic_signal_fence(memory_order_seq_cst);
	robust_head.list.next = channel->robust_entry;
	if (syscall(SYS_set_robust_list, &robust_head, sizeof robust_head) == 0)
		shared->owner = (uint32_t)gettid();
}

static int compare_pages(const void *a, const void *b)
{
	return (a > b) - (a < b);
}

static bool set_up(struct channel *channel, struct target *target, struct injection *injection,
		   struct changes *made, GError **error)
{
	int remote_fd = -1;
	if (!injection_create_file(injection, &remote_fd, &channel->fd, error))
		return false;
	uint32_t count = (uint32_t)MIN(target_thread_count(target) + SPARE_SLOTS, RECORDER_MAX_SLOTS);
	uint64_t header_bytes = align_up(sizeof(struct recorder_shared), ARCH_PAGE_BYTES);
	channel->file_bytes = SHARED_AT;
	uint8_t *local = extend_file(channel, header_bytes + bytes_of_slots(0, count), error);
	if (!local)
		return false;
	channel->shared = (void *)local;
	// If the target could shorten the file, reading it would kill memspy.
	if (fcntl(channel->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0)
		return fail_with_errno(error, "cannot seal the shared memory");
	if (!map_into_target(channel, target, injection, remote_fd, made, error))
		return false;
	channel->stamps = choose_stamps(channel, target, injection);
	seat_slots(channel, count, local + header_bytes, channel->base + SHARED_AT + header_bytes);
	switch_on(channel, target);
	return channel->shared->owner || fail_with_errno(error, "cannot set a robust futex");
}

struct channel *channel_open(struct target *target, struct injection *injection, struct changes *made,
			     GError **error)
{
	struct channel *channel = g_new0(struct channel, 1);
	channel->fd = -1;
	channel->views = g_array_new(FALSE, FALSE, sizeof(struct view));
	channel->slots = g_array_new(FALSE, FALSE, sizeof(struct channel_slot));
	channel->rule_capacity = 1 << RECORDER_MIN_RULE_BITS;
	channel->rules = g_new0(struct recorder_rule_entry, channel->rule_capacity);
	channel->stacks = g_tree_new(compare_pages);
	if (set_up(channel, target, injection, made, error))
		return channel;
	channel_free(channel);
	return NULL;
}

void channel_free(struct channel *channel)
{
	if (!channel)
		return;
	if (channel->robust_entry) {
		channel_switch_off(channel);
		struct robust_list *before = &robust_head.list;
		while (before->next != channel->robust_entry)
			before = before->next;
		before->next = channel->robust_entry->next;
	}
	for (guint i = 0; i < channel->views->len; i++)
		munmap(g_array_index(channel->views, struct view, i).start,
		       g_array_index(channel->views, struct view, i).size_bytes);
	if (channel->fd >= 0)
		close(channel->fd);
	g_array_unref(channel->views);
	g_array_unref(channel->slots);
	g_tree_unref(channel->stacks);
	g_free(channel->rules);
	g_free(channel);
}

bool channel_grow(struct channel *channel, struct target *target, struct injection *injection,
		  struct changes *made, GError **error)
{
	uint32_t count = MIN(2 * channel->slots->len, RECORDER_MAX_SLOTS);
	if (count == channel->slots->len)
		return fail(error, ERROR_FAILED, "more than %d threads are allocating", RECORDER_MAX_SLOTS);
	uint64_t size_bytes = bytes_of_slots(channel->slots->len, count);
	uint8_t *local = extend_file(channel, size_bytes, error);
	// With an old size of 0, mremap() maps a shared file again from that page on, and needs no descriptor.
	const struct arch_syscall remap = { SYS_mremap,
					    { channel->file_end - ARCH_PAGE_BYTES, 0,
					      ARCH_PAGE_BYTES + size_bytes, MREMAP_MAYMOVE } };
	remote_addr remote = 0;
	if (!local || !injection_call(injection, "mremap", remap, &remote, error) ||
	    !changes_note_mapping(made, target, CHANGE_DATA,
				  (struct remote_range){ remote, remote + ARCH_PAGE_BYTES + size_bytes },
				  error))
		return false;
	seat_slots(channel, count, local, remote + ARCH_PAGE_BYTES);
	return true;
}

struct recorder_shared *channel_shared(const struct channel *channel)
{
	return channel->shared;
}

struct remote_range channel_code(const struct channel *channel)
{
	return (struct remote_range){ channel->base + CODE_AT, channel->base + GATE_AT };
}

void channel_aim_stub(const struct channel *channel, bool sampled, struct arch_stub *stub)
{
	struct recorder_entries entries;
	memcpy(&entries, recorder_image, sizeof entries);
	stub->enter = channel->base + CODE_AT + entries.enter;
	stub->leave = channel->base + CODE_AT + entries.leave;
	stub->measure = channel->base + CODE_AT + entries.measure;
	if (sampled) {
		stub->sampling.countdowns =
			channel->base + SHARED_AT + offsetof(struct recorder_shared, sampling.countdowns);
		stub->sampling.filter =
			channel->base + SHARED_AT + offsetof(struct recorder_shared, sampling.filter);
	}
}

void channel_start_sampling(struct channel *channel, uint64_t mean_bytes, uint64_t seed)
{
	struct recorder_sampling *sampling = &channel->shared->sampling;
	sampling->random = seed;
	for (size_t i = 0; i < SAMPLE_INTERVALS; i++)
		sampling->intervals[i] =
			(uint64_t)ceil(-(double)mean_bytes * log(((double)i + 0.5) / SAMPLE_INTERVALS));
}

enum recorder_stamps channel_stamps(const struct channel *channel)
{
	return channel->stamps;
}

uint32_t channel_slot_count(const struct channel *channel)
{
	return channel->slots->len;
}

struct channel_slot channel_slot(const struct channel *channel, uint32_t index)
{
	return g_array_index(channel->slots, struct channel_slot, index);
}

void channel_signal(struct recorder_slot *slot)
{
	slot->signal++;
	if (slot->waiting)
		syscall(SYS_futex, &slot->signal, FUTEX_WAKE, 1);
}

void channel_beat(struct channel *channel)
{
	// 0 is what the recorder has noted before any stall.
	channel->heartbeat += channel->heartbeat == UINT32_MAX ? 2 : 1;
	atomic_store_explicit(&channel->shared->heartbeat, channel->heartbeat, memory_order_relaxed);
}

void channel_switch_off(struct channel *channel)
{
	channel->shared->owner = 0;
	wake_unseated(channel);
	for (uint32_t index = 0; index < MIN(channel->shared->slots_used, channel->slots->len); index++)
		channel_signal(channel_slot(channel, index).slot);
}

/** Finds the entry for @pc, or the empty one where it belongs, in our own copy. */
static uint32_t rule_index(const struct channel *channel, remote_addr pc)
{
	uint32_t mask = channel->rule_capacity - 1;
	uint32_t index = (uint32_t)recorder_rule_home(pc, mask);
	while (channel->rules[index].pc && channel->rules[index].pc != pc)
		index = (index + 1) & mask;
	return index;
}

static void store_rule(struct channel *channel, uint32_t index, remote_addr pc, uint64_t rule)
{
	struct recorder_rule_entry *copies[] = { &channel->rules[index],
						 &channel->shared->rules[channel->rule_capacity + index] };
	for (size_t i = 0; i < G_N_ELEMENTS(copies); i++) {
		atomic_store_explicit(&copies[i]->rule, rule, memory_order_release);
		atomic_store_explicit(&copies[i]->pc, pc, memory_order_release);
	}
}

/** The old table stays as it is, for the walks that are using it. */
static void grow_rules(struct channel *channel)
{
	g_autofree struct recorder_rule_entry *old = channel->rules;
	uint32_t old_capacity = channel->rule_capacity;
	channel->rule_capacity *= 2;
	channel->rules = g_new0(struct recorder_rule_entry, channel->rule_capacity);
	for (uint32_t i = 0; i < old_capacity; i++)
		if (old[i].pc)
			store_rule(channel, rule_index(channel, old[i].pc), old[i].pc, old[i].rule);
	channel->shared->rule_count = channel->rule_capacity;
}

void channel_set_rule(struct channel *channel, remote_addr pc, union recorder_rule rule)
{
	bool largest = channel->rule_capacity == 1 << RECORDER_MAX_RULE_BITS;
	if (!largest && channel->rules_used >= channel->rule_capacity / 4)
		grow_rules(channel);
	uint32_t index = rule_index(channel, pc);
	if (!channel->rules[index].pc) {
		// With no rule the recorder asks, which is slow and right.
		if (rule.kind == RULE_ASK || channel->rules_used >= channel->rule_capacity / 4 * 3)
			return;
		channel->rules_used++;
	}
	store_rule(channel, index, pc, rule.word);
}

void channel_allow_stack(struct channel *channel, struct remote_range stack)
{
	uint64_t first = stack.start / ARCH_PAGE_BYTES,
		 end = align_up(stack.end, ARCH_PAGE_BYTES) / ARCH_PAGE_BYTES;
	if (end - first >= 1 << STACK_PAGE_COUNT_BITS)
		return;
	for (uint64_t page = first; page < MIN(end, first + MAX_STACK_PAGES); page++) {
		// Small stacks can share a page, and so take the furthest end.
		uint64_t reach =
			MAX(end, GPOINTER_TO_SIZE(g_tree_lookup(channel->stacks, GSIZE_TO_POINTER(page))));
		g_tree_insert(channel->stacks, GSIZE_TO_POINTER(page), GSIZE_TO_POINTER(reach));
		channel->shared->stack_pages[recorder_stack_page_index(page * ARCH_PAGE_BYTES)] =
			page << STACK_PAGE_COUNT_BITS | (reach - page);
	}
}

static void forget_page(struct channel *channel, uint64_t page)
{
	_Atomic uint64_t *entry =
		&channel->shared->stack_pages[recorder_stack_page_index(page * ARCH_PAGE_BYTES)];
	if (*entry >> STACK_PAGE_COUNT_BITS == page)
		*entry = 0;
	g_tree_remove(channel->stacks, GSIZE_TO_POINTER(page));
}

void channel_forget_stacks(struct channel *channel, struct remote_range range)
{
	uint64_t first = range.start / ARCH_PAGE_BYTES,
		 end = align_up(range.end, ARCH_PAGE_BYTES) / ARCH_PAGE_BYTES;
	// From the top down, through the range and on to the pages below it that reach into it.
	for (;;) {
		GTreeNode *above = g_tree_lower_bound(channel->stacks, GSIZE_TO_POINTER(end));
		GTreeNode *node = above ? g_tree_node_previous(above) : g_tree_node_last(channel->stacks);
		if (!node || GPOINTER_TO_SIZE(g_tree_node_value(node)) <= first)
			return;
		forget_page(channel, GPOINTER_TO_SIZE(g_tree_node_key(node)));
	}
}
