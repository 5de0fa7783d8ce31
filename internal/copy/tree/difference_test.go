package tree_test

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func differencesOf(t *testing.T, older, newer *os.File) (found []tree.Difference) {
	t.Helper()
	must(t, tree.Differences(t.Context(), older, newer, func(d tree.Difference) error {
		found = append(found, d)
		return nil
	}))
	return found
}

func TestDifferencesTurnTheOlderFileIntoTheNewer(t *testing.T) {
	onDisksThatShare(t, func(t *testing.T, dir string) {
		// btrfs keeps the smaller of these inline.
		for _, size := range []int{1000, 16 * mib} {
			newer, older := newScribbler(t, dir+"/newer", size), open(t, dir+"/older")
			change := func(times int) {
				if size > page {
					newer.changeOften(t, times)
					return
				}
				_, err := newer.file.WriteAt([]byte{byte(times)}, 0)
				must(t, err)
			}
			change(2000)
			must(t, unix.IoctlFileClone(int(older.Fd()), int(newer.file.Fd())))
			change(200)
			must(t, newer.file.Truncate(int64(len(newer.want)+2*page)))
			found, want := differencesOf(t, older, newer.file), contents(t, newer.file)
			patched := make([]byte, len(want))
			copy(patched, contents(t, older))
			for _, d := range found {
				if part := patched[d.Offset:][:d.Length]; d.Zeros {
					clear(part)
				} else {
					copy(part, want[d.Offset:])
				}
			}
			wantBytes(t, patched, want)
			must(t, os.Remove(older.Name()), os.Remove(newer.file.Name()))
		}
	})
}

func TestDifferencesAreOnlyWhatChanged(t *testing.T) {
	for _, filesystem := range []string{"xfs", "btrfs"} {
		t.Run(filesystem, func(t *testing.T) {
			dir := sandbox.Disk(t, filesystem, 512*mib)
			newer, older := striped(t, dir+"/newer", 2048), open(t, dir+"/older")
			fd := int(newer.Fd())
			must(t, unix.IoctlFileClone(int(older.Fd()), fd))
			_, err := newer.WriteAt(bytes.Repeat([]byte{2}, page), 10*page)
			must(t, err,
				unix.Fallocate(fd, 0, 2001*page, page),
				unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE, 4000*page, page),
				newer.Truncate(5000*page))
			want := []tree.Difference{{Offset: 10 * page, Length: page}, {Offset: 4000 * page, Length: page, Zeros: true}}
			if got := differencesOf(t, older, newer); !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		})
	}
}
