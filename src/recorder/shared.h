/*
 * The memory that the recorder, inside the target, shares with memspy. The target can write all of it, so
 * memspy checks whatever it reads here. docs/architecture.md explains the protocol.
 */
#pragma once

#include "arch/address.h"
#include "arch/x86_64/inside.h"

#include <stdatomic.h>

#define RECORDER_LINE alignas(128)

enum {
	RECORDER_MAX_FRAMES = 4096,
	RECORDER_MAX_ANCHORS = 1024,
	RECORDER_MAX_SLOTS = 32768,
	RECORDER_HINT_BITS = 15,
	RECORDER_STACK_PAGE_BITS = 16,
	RECORDER_MIN_RULE_BITS = 10,
	RECORDER_MAX_RULE_BITS = 19,
	RECORDER_SHAPE_BITS = 9,
	RECORDER_SHAPE_PLACES = 112,
	RECORDER_MEMO_BITS = 12,
	RECORDER_COPY_REPEATS = 32,
	RECORDER_COPIES_TO_RING = 24,
	RECORDER_SPINS = 1500,
	RECORDER_WAIT_MS = 5,
	RECORDER_BACKOFF_MS = 120,
	RECORDER_STALL_MS = 2000,
};

/** The recorder's image, in this order: code that starts with its entry points' offsets, then the gate's page.
 */
enum { RECORDER_CODE_BYTES = 4 * ARCH_PAGE_BYTES };

struct recorder_entries {
	uint32_t enter;
	uint32_t leave;
	uint32_t measure;
};

/* Probes */

enum { RECORDER_MAX_PROBES = 1 << 12 };
/** Nothing tells how much of a stack is left. So a copy of arguments takes less than a signal's frame would. */
enum { RECORDER_MAX_COPY_BYTES = 2 << 10, RECORDER_ANY_REACH = (1 << 12) - 1 };

/** What a stub tells the recorder about its probe. */
union recorder_tag {
	uint64_t word;
	struct {
		uint64_t probe : 12;
		uint64_t only_arg0 : 10; /* if not 0, other calls are not reported */
		uint64_t arg_count : 3;
		uint64_t needed_arg : 3;  /* 1 + the argument that must not be 0 for the entry to be reported */
		uint64_t unless_arg : 3;  /* 1 + an argument that excuses it by being 0 too */
		uint64_t pointee_arg : 3; /* 1 + the argument to read through when the function returns int 0 */
		uint64_t size_arg : 3;    /* 1 + the arguments whose product is the size of a new block */
		uint64_t count_arg : 3;
		uint64_t reports_entry : 1;
		uint64_t waits : 2; /* enum recorder_wait, at the entry */
		uint64_t waits_at_return : 1;
		uint64_t inner : 1; /* its return is reported even inside another probed call */
		uint64_t sampled : 1;
		uint64_t changes_mappings : 1;
		uint64_t plain : 1; /* no thread waits, is sampled or trips, and an entry matters unless its
				       first argument is 0 */
		uint64_t reach_words : 12; /* of its stack arguments, or RECORDER_ANY_REACH */
		uint64_t may_be_variadic : 1;
		uint64_t spare : 3; /* an initializer leaves unnamed bits unset */
	};
};

enum recorder_wait { WAIT_NEVER, WAIT_ALWAYS, WAIT_IF_WATCHED };

/* Unwind rules */

/** Stand-ins for the outermost frame of a stack that is not whole. Real locations follow them. */
enum {
	LOCATION_NONE,
	LOCATION_TOO_DEEP,
	LOCATION_UNWINDING_FAILED,
	LOCATION_RECLAIMED,
	LOCATION_FIRST,
	LOCATION_LIMIT = 1 << 24
};

enum rule_kind {
	RULE_FROM_SP,   /* CFA = sp + offset */
	RULE_FROM_FP,   /* CFA = fp + offset */
	RULE_GUESS,     /* the same, in code of which nothing is known */
	RULE_REALIGNED, /* CFA = *(fp - offset), and the caller's fp is at fp */
	RULE_OUTERMOST,
	RULE_STUB,          /* inside another probed call */
	RULE_THROWING_STUB, /* inside an operator new, which may have called a new_handler */
	RULE_CALLBACK,      /* inside a function that an allocator calls, whose own calls count */
	RULE_ASK,           /* only memspy can get past this frame */
};

union recorder_rule {
	uint64_t word;
	struct {
		uint64_t location : 24;
		uint64_t fp_words : 8; /* the caller's fp is saved this far below the CFA; 0 if it is not */
		uint64_t kind : 4;
		uint64_t plumbing : 1;      /* no stack starts with this frame: it is the allocator's or an
					       operator's */
		uint64_t passes_little : 1; /* its call has no more stack arguments than a stub copies */
		uint64_t offset : 26;
	};
};

/** Entries never move and never change their pc, so a reader needs no lock. */
struct recorder_rule_entry {
	_Atomic uint64_t pc;
	_Atomic uint64_t rule;
};

static inline uint64_t recorder_rule_home(remote_addr pc, uint64_t mask)
{
	return pc & mask;
}

/** A page of some coroutine's or signal handler's stack, and how many pages from it on memspy has walked. */
enum { STACK_PAGE_COUNT_BITS = 20 };

static inline size_t recorder_stack_page_index(remote_addr address)
{
	return (address / ARCH_PAGE_BYTES * 0x9e3779b97f4a7c15) >> (64 - RECORDER_STACK_PAGE_BITS);
}

/* Events */

/**
 * An event is this word; a stamp if @stamped; the arguments; and, if @returned, the result, the pointee if the
 * probe has one, and @fresh 32-bit locations, innermost first, padded to a word. Its stack is the outermost
 * @kept frames of the ring's previous stack, then those; or else, if @memo recalls one, that. With @is_copy, a
 * recorder_copy takes the place of the locations.
 */
union recorder_event {
	uint64_t word;
	struct {
		uint64_t probe : 12;
		uint64_t returned : 1;
		uint64_t stamped : 1;
		uint64_t is_copy : 1;
		uint64_t spare : 1;
		uint64_t memo : 16;
		uint64_t kept : 13;
		uint64_t fixed_words : 6; /* between the header and the locations */
		uint64_t fresh : 13;
	};
};

/** A stack that memspy is to walk later, so that the thread need not wait. */
struct recorder_copy {
	remote_addr start;
	struct arch_kept_regs kept;
	uint64_t words[]; /* from the return address on */
};

/** A memo is 0, or one of these with an index under which the ring keeps a stack. A stack that is recalled does
 * not become the previous one. */
enum { MEMO_STORES = 1 << 14, MEMO_RECALLS = 1 << 15, RECORDER_MEMOS = 1 << RECORDER_MEMO_BITS };

/** One more than the deepest stack, for the stand-in that says it was cut. */
enum { RECORDER_STACK_CAPACITY = RECORDER_MAX_FRAMES + 1 };
enum { RECORDER_MAX_EVENT_BYTES = (4 + ARCH_MAX_ARGS + RECORDER_STACK_CAPACITY / 2 + 1) * 8 };

/* Slots */

enum recorder_question {
	QUESTION_STACK,
	QUESTION_FRAME,     /* the same, before a call whose stack arguments are to be copied */
	QUESTION_TOO_LARGE, /* may a part of the frame stand for all of it? If not, there is no answer */
	QUESTION_ENTRY,
	QUESTION_RETURN,   /* before its event is published */
	QUESTION_TRIPWIRE, /* after that */
};

struct recorder_ask {
	uint32_t question;
	uint32_t probe;
	int32_t tid; /* where WAIT_ALWAYS waits; not its slot's if it is a vfork child */
	uint64_t args[ARCH_MAX_ARGS];
	remote_addr sp; /* of the caller; its return address is just below */
	remote_addr thread_pointer;
	remote_addr state; /* a struct arch_entry_state or arch_return_state */
	uint64_t result;
	struct arch_kept_regs kept;
};

struct recorder_answer {
	struct remote_range own_stack; /* readable for as long as the thread lives; empty if not known */
	uint32_t frame_bytes;          /* readable, and all of the caller's frame, or more than may be copied */
	uint32_t nested;
	uint32_t trips; /* the stack has a frame that memspy is looking out for */
	uint32_t count;
	uint32_t locations[RECORDER_STACK_CAPACITY];
};

/** A frame of the last stack: its return address, and the stack pointer just above that. */
struct recorder_frame {
	remote_addr sp;
	remote_addr pc;
};

/** A word, other than a return address, on which the last stack depends from frame @depth outward. */
struct recorder_anchor {
	remote_addr at;
	uint64_t value;
	uint64_t depth;
};

/** Where the words lie on which a stack depends, counted in words from @sp. */
struct recorder_shape {
	uint64_t key;
	remote_addr sp;
	uint64_t seed; /* of its stacks' hashes */
	uint64_t count;
	int16_t places[RECORDER_SHAPE_PLACES];
};

/** One thread's state. A signal handler that interrupts the recorder takes a second one. */
struct recorder_slot {
	uint64_t ring_mask;
	uint64_t generation; /* of its shapes and memos */
	uint32_t index;

	/* The recorder's own. memspy zeroes this part to hand the slot to another thread. */
	struct recorder_own {
		uint64_t busy_at;
		uint64_t position;
		uint64_t room_until;
		struct remote_range stack;
		uint32_t epoch;
		uint32_t depth;
		uint32_t anchor_count;
		int32_t memo_credit;
		/* Those that memspy has yet to read. */
		struct recorder_copies {
			uint64_t until; /* a position inside the last one */
			uint32_t count;
			uint8_t repeats[61]; /* by the return address that has no rule */
		} copies;
	} own;

	RECORDER_LINE _Atomic uint64_t head;
	_Atomic int32_t tid; /* in the target's PID namespace */

	RECORDER_LINE _Atomic uint64_t tail;

	RECORDER_LINE _Atomic uint32_t asked;
	_Atomic uint32_t answered;
	_Atomic uint32_t signal; /* futex: memspy raises it after an answer or after making room */
	_Atomic uint32_t waiting;
	struct recorder_ask ask;
	struct recorder_answer answer;

	RECORDER_LINE struct recorder_frame frames[RECORDER_MAX_FRAMES + 8]; /* outermost at 1 */
	struct recorder_frame fresh_frames[RECORDER_MAX_FRAMES];
	struct recorder_anchor anchors[RECORDER_MAX_ANCHORS];
	struct recorder_anchor fresh_anchors[RECORDER_MAX_ANCHORS];
	RECORDER_LINE struct recorder_shape shapes[1 << RECORDER_SHAPE_BITS];
	uint64_t memos[RECORDER_MEMOS];

	/* An event that starts near the end runs on, into RECORDER_MAX_EVENT_BYTES behind the ring. */
	RECORDER_LINE uint8_t ring[];
};

/* Sampling */

enum { SAMPLE_INTERVALS = 4096, SAMPLE_WAYS = 8, SAMPLE_BUCKETS = 1 << 15, FILTER_OVERFLOWED = 0x80 };

struct recorder_sampling {
	struct recorder_countdown {
		alignas(64) _Atomic int64_t bytes; /* 0 until its first use */
	} countdowns[1 << ARCH_COUNTDOWN_BITS];
	/* How many sampled live blocks have each index, and which they are. One that does not fit marks its
	 * index. */
	_Atomic uint8_t filter[1 << ARCH_FILTER_BITS];
	_Atomic uint64_t blocks[SAMPLE_BUCKETS][SAMPLE_WAYS];
	_Atomic uint64_t random;
	uint64_t intervals[SAMPLE_INTERVALS]; /* the quantiles of an exponential distribution */
};

/* The whole */

enum { KEY_FREE = 0, KEY_RETIRED = 2 };

/** A key is odd, so that a thread pointer of 0 has one. */
static inline uint64_t recorder_key(uint64_t identity)
{
	return identity << 1 | 1;
}

enum recorder_stamps { STAMPS_NONE, STAMPS_CLOCK, STAMPS_COUNTER };

struct recorder_shared {
	/* Read at every call, and seldom written. */
	_Atomic uint32_t owner;      /* robust futex: memspy's thread id until it dies or leaves */
	_Atomic uint32_t epoch;      /* never 0; rises when remembered stacks may be wrong */
	_Atomic uint32_t rule_count; /* a power of two; the table in use starts at that index of @rules */
	_Atomic uint32_t stamps;     /* STAMPS_NONE while there is only one ring */
	_Atomic uint32_t keyed_by_tid;
	uint32_t stamps_with_threads;
	struct remote_range watched; /* the callers for which WAIT_IF_WATCHED waits */
	/* With @has_tripwire, a return waits if it is inner, is this large, or uses up the allowance. */
	uint32_t has_tripwire;
	uint32_t trips_if_inner;
	uint64_t trip_bytes;

	RECORDER_LINE _Atomic uint32_t doorbell; /* futex */
	_Atomic uint32_t sleeping;
	/* Where each side ran last. To spin on the other's processor would only keep that from running. */
	_Atomic uint32_t ringer_processor, memspy_processor;
	_Atomic uint32_t wants_slots;

	RECORDER_LINE _Atomic uint32_t heartbeat;
	_Atomic uint32_t stalled_at;
	_Atomic uint32_t slot_count; /* futex */
	_Atomic uint32_t slots_used; /* none at or above this index has ever been taken */
	_Atomic uint64_t lost_events;

	RECORDER_LINE _Atomic uint64_t counter;
	RECORDER_LINE _Atomic int64_t allowance_bytes;

	RECORDER_LINE _Atomic uint64_t asking[RECORDER_MAX_SLOTS / 64];
	struct recorder_seat {
		_Atomic uint64_t key;
		remote_addr slot;
	} seats[RECORDER_MAX_SLOTS];
	_Atomic uint16_t least_frames[RECORDER_MAX_PROBES]; /* 1 + the bytes of its callers' smallest; or 0 */
	_Atomic uint16_t hints[1 << RECORDER_HINT_BITS];
	_Atomic uint64_t stack_pages[1 << RECORDER_STACK_PAGE_BITS];
	struct recorder_sampling sampling;
	struct recorder_rule_entry rules[2 << RECORDER_MAX_RULE_BITS];
};

/** @needed and @unless are as in a tag. */
static inline bool recorder_call_matters(unsigned needed, unsigned unless, const uint64_t *args)
{
	return !needed || args[needed - 1] || (unless && !args[unless - 1]);
}
