package tree_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
)

// BenchmarkCopy reports the speed of copying and syncing 50,000 small files, as a multiple of cp's.
func BenchmarkCopy(b *testing.B) {
	base := sandbox.Disk(b, "ext4", 8<<30, "-N", "1000000")
	from := base + "/from"
	for i := range 50_000 {
		dir := fmt.Sprint(from, "/", i/100)
		must(b, os.MkdirAll(dir, 0o755), os.WriteFile(fmt.Sprint(dir, "/", i), make([]byte, 1+i%4096), 0o644))
	}
	// The copies stay, because ext4 is slow to reuse inodes that were just freed.
	timed := func(copyTo func(string)) time.Duration {
		to, err := os.MkdirTemp(base, "")
		must(b, err)
		sandbox.Run(b, "sync", "-f", base)
		start := time.Now()
		copyTo(to)
		sandbox.Run(b, "sync", "-f", base)
		return time.Since(start)
	}
	var ours, theirs time.Duration
	for b.Loop() {
		ours += timed(func(to string) { must(b, tree.Copy(b.Context(), from, to, tree.Options{})) })
		theirs += timed(func(to string) { sandbox.Run(b, "cp", "-aT", from, to) })
	}
	b.ReportMetric(float64(ours.Nanoseconds())/float64(b.N), "ns/op")
	b.ReportMetric(theirs.Seconds()/ours.Seconds(), "x-cp")
}
