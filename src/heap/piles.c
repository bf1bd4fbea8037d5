#include "heap/piles.h"

enum { LEAST_SHARE_BLOCKS = 1 << 18, BLOCKS_IN_ROUND = 1 << 22, LEAST_ROUNDS = 4 };
/** So that the tops of the piles fall into different sets of a cache. */
enum { STAGGER_ROWS = 4 };

struct rounds {
	struct graph *graph;
	block_source *source;
	void *data;
	graph_change *change;
	unsigned share_count;
	size_t pile_rows; /* with their slack */
	struct segment rows;
	struct piles piles[MAX_SHARES];
	bool has_more[MAX_SHARES];
	_Atomic size_t next_pile;
};

static struct block_row *bottom_of(const struct rounds *rounds, unsigned share, size_t pile)
{
	return (struct block_row *)rounds->rows.base + (share * (size_t)PILES + pile) * rounds->pile_rows;
}

static void fill_piles(void *work, struct work_share share)
{
	struct rounds *rounds = work;
	for (unsigned i = share.index; i < rounds->share_count; i += share.count) {
		struct piles *piles = &rounds->piles[i];
		for (size_t pile = 0; pile < PILES; pile++) {
			piles->tops[pile] = bottom_of(rounds, i, pile);
			piles->limits[pile] = piles->tops[pile] + rounds->pile_rows - PILE_SLACK_ROWS - 1;
		}
		piles->is_full = false;
		rounds->has_more[i] =
			rounds->has_more[i] &&
			rounds->source(rounds->data, (struct work_share){ i, rounds->share_count }, piles);
	}
}

/** The most that all threads together may be adding. */
static size_t rows_at_once(const struct rounds *rounds)
{
	return rounds->pile_rows * rounds->share_count * rounds->share_count;
}

static void empty_piles(void *work, struct work_share share)
{
	struct rounds *rounds = work;
	for (size_t pile = 0; (share.count == 1 || graph_has_lines_for(rounds->graph, rows_at_once(rounds))) &&
			      (pile = rounds->next_pile++) < PILES;)
		for (unsigned i = 0; i < rounds->share_count; i++)
			rounds->change(rounds->graph, bottom_of(rounds, i, pile),
				       (size_t)(rounds->piles[i].tops[pile] - bottom_of(rounds, i, pile)));
}

static bool run_round(struct rounds *rounds, unsigned changing_threads)
{
	helpers_share(rounds->share_count, fill_piles, rounds);
	for (rounds->next_pile = 0; rounds->next_pile < PILES;) {
		if (changing_threads > 1)
			graph_reserve_lines(rounds->graph, 2 * rows_at_once(rounds));
		helpers_share(changing_threads, empty_piles, rounds);
	}
	bool has_more = false;
	for (unsigned i = 0; i < rounds->share_count; i++)
		has_more |= rounds->has_more[i];
	return has_more;
}

static void run_rounds(struct graph *graph, block_source *source, void *data, size_t count,
		       graph_change *change)
{
	struct rounds rounds = { graph, source, data, change,
				 .share_count = helpers_for(count / LEAST_SHARE_BLOCKS) };
	rounds.pile_rows = MIN(count / LEAST_ROUNDS, BLOCKS_IN_ROUND) / PILES / rounds.share_count +
			   2 * (size_t)PILE_SLACK_ROWS + STAGGER_ROWS;
	size_t size_bytes = rounds.pile_rows * PILES * rounds.share_count * sizeof(struct block_row);
	if (!room_take(graph->room, size_bytes))
		return;
	segment_reserve(&rounds.rows, size_bytes);
	for (unsigned i = 0; i < rounds.share_count; i++) {
		rounds.piles[i].sprawlers = g_array_new(FALSE, FALSE, sizeof(struct block_row));
		rounds.has_more[i] = true;
	}
	// What is removed may reach beyond the block that it overlaps.
	while (run_round(&rounds, change == graph_remove ? 1 : rounds.share_count))
		continue;
	for (unsigned i = 0; i < rounds.share_count; i++) {
		g_autoptr(GArray) sprawlers = rounds.piles[i].sprawlers;
		change(graph, (const struct block_row *)sprawlers->data, sprawlers->len);
	}
	segment_free(&rounds.rows);
	room_give_back(graph->room, size_bytes);
}

void piles_add_tracked(struct graph *graph, block_source *source, void *data, size_t count)
{
	run_rounds(graph, source, data, count, graph_add_tracked);
}

void piles_remove(struct graph *graph, block_source *source, void *data, size_t count)
{
	run_rounds(graph, source, data, count, graph_remove);
}
