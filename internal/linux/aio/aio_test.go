package aio

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// scattered returns requests for every other block, with random data. A large slice is aligned to a page.
func scattered(count int) (requests []Request) {
	data := make([]byte, max(count, 16)*alignment)
	_, _ = rand.Read(data)
	for i := range count {
		requests = append(requests, Request{int64(2 * i * alignment), data[i*alignment:][:alignment]})
	}
	return requests
}

func open(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	file, err := os.OpenFile(path, flags|os.O_CREATE, 0o600)
	if err != nil {
		sandbox.Skip(t, "needs direct I/O in TMPDIR: "+err.Error())
	}
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func TestWhatIsWrittenIsReadBack(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	direct, plain := open(t, path, unix.O_DIRECT), open(t, path, os.O_RDWR)
	written, read := scattered(MostRequests), scattered(MostRequests)
	if undone := append(Write(plain, written), Read(direct, read)...); len(undone) > 0 {
		t.Fatalf("%d requests are undone", len(undone))
	}
	for i := range read {
		if !bytes.Equal(read[i].Data, written[i].Data) {
			t.Errorf("request %d differs", i)
		}
	}
	if _, err := plain.WriteAt([]byte("odd"), 1); err != nil {
		t.Errorf("the file is left direct: %v", err)
	}
}

func TestWhatCannotBeDoneIsReturned(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	direct, plain := open(t, path, unix.O_DIRECT), open(t, path, os.O_RDWR)
	many, odd, beyond := scattered(MostRequests+2), scattered(3), scattered(2)
	odd[0].Offset++
	odd[2].Data = odd[2].Data[:512]
	beyond[1].Offset = 1 << 30
	for _, c := range []struct {
		name         string
		undone, want []Request
	}{
		{"too many", Write(plain, many), many[MostRequests:]},
		{"not aligned", Write(plain, odd), []Request{odd[0], odd[2]}},
		{"past the end", Read(direct, beyond), beyond[1:]},
		{"read-only", Write(open(t, path, os.O_RDONLY), beyond), beyond},
	} {
		if len(c.undone) != len(c.want) {
			t.Fatalf("%s: %d are undone, want %d", c.name, len(c.undone), len(c.want))
		}
		for i, r := range c.undone {
			if r.Offset != c.want[i].Offset {
				t.Errorf("%s: the one at %d is undone, want %d", c.name, r.Offset, c.want[i].Offset)
			}
		}
	}
}

func TestMoreCallersThanQueuesGetTheirOwnData(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	direct, written := open(t, path, unix.O_DIRECT), scattered(MostRequests)
	Write(open(t, path, os.O_RDWR), written)
	var callers sync.WaitGroup
	for range 3 * mostQueues {
		callers.Go(func() {
			read := scattered(MostRequests)
			for _, r := range Read(direct, read) {
				_, _ = direct.ReadAt(r.Data, r.Offset) // The comparison finds a failure.
			}
			for i := range read {
				if !bytes.Equal(read[i].Data, written[i].Data) {
					t.Errorf("request %d differs", i)
				}
			}
		})
	}
	callers.Wait()
	if got := made.Load(); got > mostQueues {
		t.Errorf("there are %d queues", got)
	}
}
