#include "devscan.h"

#include <malloc.h>

void devscan_spare_memory(void)
{
#ifdef __GLIBC__
	/* Each thread would get an arena, and keep what it frees there. The GIL has them take turns anyway. */
	mallopt(M_ARENA_MAX, 1);
	/* glibc would raise this to the largest block ever freed, and then keep each long list of IDs. */
	mallopt(M_MMAP_THRESHOLD, 256 << 10);
#endif
}
