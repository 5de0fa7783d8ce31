package tree

import (
	"bytes"
	"crypto/rand"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// stopClonesAt makes clones behave as on an older XFS that runs out of room at an offset: the error is dropped, and only
// a caller who gave a length learns that the clone is short.
func stopClonesAt(t *testing.T, offset uint64) {
	ioctlCloneRange = func(to int, asked *unix.FileCloneRange) error {
		if asked.Src_length != 0 && asked.Src_offset+asked.Src_length <= offset {
			return unix.IoctlFileCloneRange(to, asked)
		}
		short := *asked
		short.Src_length = offset - asked.Src_offset
		if err := unix.IoctlFileCloneRange(to, &short); err != nil || asked.Src_length == 0 {
			return err
		}
		return unix.EINVAL
	}
	t.Cleanup(func() { ioctlCloneRange = unix.IoctlFileCloneRange })
}

func TestAShortCloneIsNeverTakenForAWholeOne(t *testing.T) {
	dir := sandbox.Disk(t, "xfs", 512<<20)
	data := make([]byte, 1<<20+512)
	_, _ = rand.Read(data)
	noError(t, os.WriteFile(dir+"/source", data, 0o600))
	create := func(name string) *os.File {
		file, err := os.OpenFile(dir+"/"+name, os.O_RDWR|os.O_CREATE, 0o600)
		noError(t, err)
		t.Cleanup(func() { _ = file.Close() })
		return file
	}
	wantWhole := func(name string) {
		t.Helper()
		if got, err := os.ReadFile(dir + "/" + name); err != nil || !bytes.Equal(got, data) {
			t.Errorf("%s has %d of %d bytes, or other ones (%v)", name, len(got), len(data), err)
		}
	}
	source := create("source")
	finish := func(name string) error {
		clone, err := NewClone(source, create(name))
		noError(t, err)
		return clone.Finish(t.Context())
	}
	noError(t, finish("whole"))
	wantWhole("whole")

	stopClonesAt(t, 512<<10)
	if finish("short") == nil {
		t.Error("half a clone was taken for success")
	}
	noError(t, CopyImage(t.Context(), source, create("copy"), Options{}))
	wantWhole("copy")
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
