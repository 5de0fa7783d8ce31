//go:build e2e

package compat

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// workload appends numbered lines to a file in a mounted volume, and syncs each.
type workload struct {
	volume rig.Volume
	lines  atomic.Int64 // how many have been synced
	stop   func()
}

func journalLine(n int64) string { return fmt.Sprintf("line %d\n", n) }

func startWorkload(t *testing.T, v rig.Volume) *workload {
	t.Helper()
	file, err := os.Create(filepath.Join(v.Target(), "journal"))
	rig.Check(t, err)
	w := &workload{volume: v}
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		defer func() { _ = file.Close() }()
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			_, err := file.WriteString(journalLine(w.lines.Load()))
			if err := errors.Join(err, file.Sync()); err != nil {
				t.Errorf("the workload of %s has failed: %v", v.Name, err)
				return
			}
			w.lines.Add(1)
		}
	})
	w.stop = func() { cancel(); writer.Wait() }
	t.Cleanup(w.stop)
	return w
}

func (w *workload) awaitProgress(t *testing.T) {
	t.Helper()
	before := w.lines.Load()
	sandbox.Await(t, "the workload of "+w.volume.Name+" writes", func() bool { return w.lines.Load() > before })
}

// wantJournalOn ends the workload, mounts its volume anew through a driver, and checks all that it has written.
func (w *workload) wantJournalOn(t *testing.T, d *rig.Driver) {
	t.Helper()
	w.stop()
	w.volume.Unmount()
	var want strings.Builder
	for n := range w.lines.Load() {
		want.WriteString(journalLine(n))
	}
	v := via(d, w.volume)
	wantData(t, v, v.Name)
	rig.WantFile(t, filepath.Join(v.Target(), "journal"), want.String())
	v.Unmount()
}
