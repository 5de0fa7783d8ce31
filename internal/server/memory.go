package server

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// Go lets the heap grow to twice what is live before it collects. A small node then collects all the time, and a
// crowded one, whose records stay live, takes twice the memory that it needs.
const (
	leastGarbage   = 8 << 20  // bytes
	garbageOfLoad  = 40 << 20 // before the first collection
	goLeastHeap    = 4 << 20  // which Go scales by the percentage too
	garbagePercent = 30       // of what is live, where that is more than leastGarbage
)

// pacing runs load, and from then on sets the garbage collector's target anew after each collection. It leaves the
// collector alone if the operator has set GOGC.
func pacing(load func() error) error {
	if os.Getenv("GOGC") != "" {
		return load()
	}
	// Much of what loading allocates stays in use, so an early collection would only delay the start.
	debug.SetGCPercent(100 * garbageOfLoad / goLeastHeap)
	paceAfterEachCollection()
	defer pace()
	return load()
}

func paceAfterEachCollection() {
	// The next collection finds this value unreachable. It holds a pointer, so that it is not batched with others.
	runtime.AddCleanup(new(*int), func(struct{}) {
		pace()
		paceAfterEachCollection()
	}, struct{}{})
}

func pace() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(max(int(100*leastGarbage/max(live[0].Value.Uint64(), goLeastHeap)), garbagePercent))
}
