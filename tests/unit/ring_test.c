// SPDX-License-Identifier: Apache-2.0
/*
 * The ring in user space:
 *   ring_test model SEED     two honest sides in random order, checked against a queue
 *   ring_test fuzz SEED      the same while all that they share is scribbled on
 *   ring_test threads SEED   two threads that sleep until they are rung
 */

#include <assert.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <memlego/ring.h>

#define SHIFT	7
#define CHUNKS	20
#define STEPS	400000
#define RECORDS	100000

/* Three allocations, so that the sanitizer sees whatever strays from one. */
static struct memlego_ring ring;
static struct memlego_sender tx;
static struct memlego_receiver rx;
static bool lent[CHUNKS];
static uint64_t sent, received, total;
static unsigned int seed;

static __u32 length_of(uint64_t number)
{
	return (number * 2654435761u + seed) / 7 % (memlego_ring_longest(&ring) + 1);
}

static bool send_one(void)
{
	__u32 length = length_of(sent);
	void *room = memlego_sender_reserve(&tx, length);

	if (!room)
		return false;
	assert(lent[((__u8 *)room - 1 - ring.arena) >> SHIFT]);
	memset(room, (__u8)sent++, length);
	memlego_sender_commit(&tx, length);
	return true;
}

static bool receive_one(bool honest)
{
	__u8 copy[1 << SHIFT];
	__u32 length;
	const void *record = memlego_receiver_peek(&rx, &length);

	if (!record)
		return false;
	memcpy(copy, record, length);
	if (!memlego_receiver_consume(&rx, length))
		return false;
	assert(!honest || length == length_of(received));
	while (honest && length)
		assert(copy[--length] == (__u8)received);
	received++;
	total++;
	return true;
}

static void resize(bool grow)
{
	int chunk = rand() % CHUNKS;

	if (grow && !lent[chunk] && memlego_sender_chunks(&tx) < MEMLEGO_RING_CHUNKS) {
		lent[chunk] = true;
		memlego_sender_grow(&tx, chunk);
	} else if (!grow && (chunk = memlego_sender_shrink(&tx)) >= 0) {
		assert(lent[chunk]);
		lent[chunk] = false;
		memset(ring.arena + (chunk << SHIFT), 0xEE, 1 << SHIFT);
	}
}

/* Values near the true ones get past the first checks. */
static void scribble(void)
{
	__u32 *places[] = {
		(__u32 *)ring.out + rand() % 16, (__u32 *)ring.in + rand() % 4, &ring.out->head,
		&ring.in->tail, (__u32 *)ring.arena + rand() % (CHUNKS << SHIFT >> 2),
		ring_record(&ring, tx.table[ring_index(&ring, rx.tail)], rx.tail & ~7u),
	};
	__u32 *word = places[rand() % 6];
	__u32 values[] = { rand(), rand() % 256, -(rand() % 16), *word + rand() % 4096 - 2048,
			   *word + 8 * (rand() % 64 - 32), *word ^ 1u << rand() % 32 };

	*word = values[rand() % 6];
}

static void restart(void)
{
	static __u32 session;

	memlego_sender_restart(&tx, ++session);
	received = sent;
}

static void take_turns(bool honest, int steps)
{
	for (int step = 0; step < steps; step++) {
		/* Spells in which the ring fills, and in which it drains. */
		int dice = rand() % 1000, sends = step / 500 % 2 ? 600 : 300, held = 0;

		if (dice < sends && memlego_sender_is_heard(&tx))
			send_one();
		else if (dice >= sends && dice < 900 && memlego_receiver_follow(&rx))
			receive_one(honest);
		else if (dice >= 900 && dice < 980)
			resize(dice < 945);
		else if (dice == 980)
			restart();
		else if (dice > 980 && !honest)
			scribble();

		for (int chunk = 0; chunk < CHUNKS; chunk++)
			held += lent[chunk];
		assert(held == (int)memlego_sender_chunks(&tx));
	}
}

static sem_t data_doorbell, room_doorbell;

static void *keep_sending(void *unused)
{
	while (sent < RECORDS) {
		bool done = send_one();

		if (!done) {
			memlego_sender_stall(&tx);
			done = send_one();
		}
		if (memlego_sender_owes_doorbell(&tx))
			sem_post(&data_doorbell);
		if (!done)
			sem_wait(&room_doorbell);
		else if (rand() % 16 == 0)
			resize(memlego_sender_chunks(&tx) < 2 || rand() % 2);
	}
	return unused;
}

/* A doorbell that is lost leaves it hanging. */
static void run_threads(void)
{
	pthread_t sender;

	sem_init(&data_doorbell, 0, 0);
	sem_init(&room_doorbell, 0, 0);
	resize(true);
	assert(memlego_receiver_follow(&rx));
	pthread_create(&sender, NULL, keep_sending, NULL);
	while (received < RECORDS) {
		bool got = receive_one(true);

		if (memlego_receiver_owes_doorbell(&rx))
			sem_post(&room_doorbell);
		if (got || !memlego_receiver_sleep(&rx))
			continue;
		memlego_receiver_watch(&rx, received % 2);
		memlego_receiver_watch(&rx, false);
		if (!memlego_receiver_has_data(&rx))
			sem_wait(&data_doorbell);
	}
	pthread_join(sender, NULL);
}

int main(int argc, char **argv)
{
	assert(argc == 3);
	srand(seed = atoi(argv[2]));
	ring = (struct memlego_ring){ calloc(1, sizeof(*ring.out)), calloc(1, sizeof(*ring.in)),
				      calloc(CHUNKS, 1 << SHIFT), CHUNKS, SHIFT };
	tx.ring = rx.ring = ring;
	/* Positions wrap early in each run. */
	tx.head = tx.first = tx.end = -(100 << SHIFT);
	restart();

	if (!strcmp(argv[1], "threads")) {
		run_threads();
	} else {
		if (!strcmp(argv[1], "fuzz"))
			take_turns(false, STEPS);
		/* Whatever came before, a new session is sound. */
		restart();
		memlego_receiver_leave(&rx);
		total = 0;
		take_turns(true, STEPS / 4);
	}
	printf("%ju\n", (uintmax_t)total);
	return 0;
}
