package ident

import (
	"bytes"
	"crypto/sha256"
	"slices"
)

// Rendezvous orders the keys of nodes by their hash with a name. Every node finds the same order, and names spread evenly.
func Rendezvous(keys []string, name string) []string {
	weights := make(map[string][sha256.Size]byte, len(keys))
	for _, key := range keys {
		weights[key] = sha256.Sum256([]byte(key + "@" + name))
	}
	return slices.SortedFunc(slices.Values(keys), func(a, b string) int {
		x, y := weights[a], weights[b]
		return bytes.Compare(x[:], y[:])
	})
}
