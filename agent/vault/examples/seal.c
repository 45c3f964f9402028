// SPDX-License-Identifier: Apache-2.0
/*
 * Fetches each URL, compresses it, and prints a keyed tag of the result. Built with the vault's
 * plugin and seal.list, neither libcurl nor zlib can read the key:
 *
 *	MEMLEGO_VAULT=seal.list clang-14 -O2 -fpass-plugin=./memlego-vault.so seal.c \
 *		-lmemlego -lcurl -lz -o seal
 *	./seal KEY-FILE file:///etc/services
 */

#include <curl/curl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#define MOST_BYTES (16 << 20)
#define ROTATE(x, n) ((x) << (n) | (x) >> (64 - (n)))

struct download {
	unsigned char *bytes;
	size_t size;
};

static size_t append(char *bytes, size_t one, size_t count, void *state)
{
	struct download *download = state;

	if (one * count > MOST_BYTES - download->size)
		return 0;
	memcpy(download->bytes + download->size, bytes, count);
	download->size += count;
	return count;
}

static void mix(uint64_t v[4], int rounds)
{
	while (rounds--) {
		v[0] += v[1], v[1] = ROTATE(v[1], 13) ^ v[0], v[0] = ROTATE(v[0], 32);
		v[2] += v[3], v[3] = ROTATE(v[3], 16) ^ v[2];
		v[0] += v[3], v[3] = ROTATE(v[3], 21) ^ v[0];
		v[2] += v[1], v[1] = ROTATE(v[1], 17) ^ v[2], v[2] = ROTATE(v[2], 32);
	}
}

/* SipHash-2-4. */
static uint64_t tag(const uint64_t key[2], const unsigned char *bytes, size_t size)
{
	uint64_t v[4] = { key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d,
			  key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573 };

	for (size_t at = 0; at <= size; at += 8) {
		uint64_t word = (uint64_t)size << 56;

		if (size - at >= 8)
			memcpy(&word, bytes + at, 8);
		else
			memcpy(&word, bytes + at, size - at);
		v[3] ^= word;
		mix(v, 2);
		v[0] ^= word;
	}
	v[2] ^= 0xff;
	mix(v, 4);
	return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static int seal_all(int key_file, char **urls, unsigned char *plain, unsigned char *packed)
{
	struct download download = { plain, 0 };
	CURL *curl = curl_easy_init();
	uint64_t key[2];

	if (!curl || read(key_file, key, sizeof(key)) != sizeof(key))
		return fputs("seal: give a key file of 16 bytes\n", stderr), 1;
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, &download);
	for (; *urls; urls++) {
		uLongf size = 2 * MOST_BYTES;

		download.size = 0;
		curl_easy_setopt(curl, CURLOPT_URL, *urls);
		if (curl_easy_perform(curl) != CURLE_OK ||
		    compress2(packed, &size, plain, download.size, Z_DEFAULT_COMPRESSION) != Z_OK)
			break;
		printf("%016" PRIx64 " %lu %s\n", tag(key, packed, size), size, *urls);
	}
	curl_easy_cleanup(curl);
	if (*urls)
		fprintf(stderr, "seal: cannot fetch %s, or it has over 16 MiB\n", *urls);
	return !!*urls;
}

int main(int argc, char **argv)
{
	static unsigned char plain[MOST_BYTES], packed[2 * MOST_BYTES];

	if (argc < 3)
		return fputs("usage: seal KEY-FILE URL...\n", stderr), 2;
	return seal_all(open(argv[1], O_RDONLY), argv + 2, plain, packed);
}
