/* Suggestions for a mistyped word. */
#pragma once

#include <stddef.h>

/** How many slips lie between two words, in any letter case; SIZE_MAX if they are not alike. */
size_t spelling_distance(const char *typed, const char *word);
