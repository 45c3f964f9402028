// SPDX-License-Identifier: Apache-2.0
/*
 * A notice board in a named segment.
 *
 *     cc board.c $(pkg-config --cflags --libs memlego) -o board
 *     one$ ./board 'back at ten'      shows the notice for as long as it runs
 *     two$ ./board
 */

#include <err.h>
#include <memlego.h>
#include <stdio.h>
#include <unistd.h>

#define BOARD_BYTES 4096

int main(int argc, char **argv)
{
	/* Without a size, only a segment that exists will do. */
	char *board = memlego_shm_malloc("board", argc > 1 ? BOARD_BYTES : 0);

	if (!board)
		err(1, "the board");
	if (argc > 1) {
		snprintf(board, BOARD_BYTES, "%s", argv[1]);
		pause();
	}
	/* Others can write it at any time, so nothing relies on its NUL. */
	printf("%.*s\n", (int)memlego_shm_size(board), board);
	return memlego_shm_free(board);
}
