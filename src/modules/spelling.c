#include "modules/spelling.h"

#include <glib.h>
#include <stdint.h>
#include <string.h>

enum { MAX_LETTERS = 128 };

size_t spelling_distance(const char *typed, const char *word)
{
	size_t rows = strlen(typed), columns = strlen(word), limit = 1 + MIN(rows / 4, 2);
	if (rows >= MAX_LETTERS || columns >= MAX_LETTERS)
		return SIZE_MAX;
	size_t partial = rows >= 3 && strcasestr(word, typed) ? limit + 1 + columns - rows : SIZE_MAX;
	if (MAX(rows, columns) - MIN(rows, columns) > limit)
		return partial;
	// Only the last three rows of the table are kept. Swapping two letters is one slip.
	size_t table[3][MAX_LETTERS];
	for (size_t i = 0; i <= rows; i++) {
		size_t *row = table[i % 3], *above = table[(i + 2) % 3], *earlier = table[(i + 1) % 3];
		for (size_t j = 0; j <= columns; j++) {
			row[j] = i + j;
			if (i == 0 || j == 0)
				continue;
			row[j] = MIN(MIN(above[j], row[j - 1]) + 1,
				     above[j - 1] +
					     (g_ascii_tolower(typed[i - 1]) != g_ascii_tolower(word[j - 1])));
			if (i > 1 && j > 1 && typed[i - 1] == word[j - 2] && typed[i - 2] == word[j - 1])
				row[j] = MIN(row[j], earlier[j - 2] + 1);
		}
	}
	return table[rows % 3][columns] <= limit ? table[rows % 3][columns] : partial;
}
