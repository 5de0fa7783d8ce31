package reliability_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
)

// contents holds the text last synced to each slot of a volume, or nothing where that is not known. A slot
// is a file, or a range of a raw device.
type contents [3]string

const slotBytes = 20 << 10

func fill(text string) []byte { return bytes.Repeat([]byte(text+"\n"), slotBytes)[:slotBytes] }

func (v *volume) locate(root string, slot int) (path string, offset int64) {
	if v.Block {
		return root, int64(slot) * (v.kind.spec.Bytes - slotBytes) / int64(len(v.data)-1) &^ 4095
	}
	return filepath.Join(root, "slot"+strconv.Itoa(slot)), 0
}

func (v *volume) writeSlot(slot int, text string) error {
	path, offset := v.locate(v.Target(), slot)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(fill(text), offset)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil || v.Block {
		return err
	}
	return durable.Sync(v.Target())
}

// verify checks the data, the size and the mode that a mount of the volume shows.
func (v *volume) verify(root string) error {
	for slot, text := range v.data {
		if text == "" {
			continue
		}
		path, offset := v.locate(root, slot)
		file, err := os.Open(path)
		if err != nil {
			return fmt.Errorf("volume %s (%s) has lost data: %w", v.Name, v.kind.name, err)
		}
		got := make([]byte, slotBytes)
		_, err = file.ReadAt(got, offset)
		if err = errors.Join(err, file.Close()); err != nil || !bytes.Equal(got, fill(text)) {
			return errors.Join(fmt.Errorf("volume %s (%s) has lost data: slot %d begins %q, want %q", v.Name, v.kind.name, slot, got[:16], text), err)
		}
	}
	if want := v.Params["mode"]; want != "" {
		var st unix.Stat_t
		if err := unix.Stat(root, &st); err != nil || fmt.Sprintf("%04o", st.Mode&0o7777) != want {
			return errors.Join(fmt.Errorf("volume %s (%s) has mode %o, want %s", v.Name, v.kind.name, st.Mode, want), err)
		}
	}
	return v.verifySize(root)
}

func (v *volume) verifySize(root string) error {
	var size, least int64
	switch {
	case v.Block:
		device, err := os.Open(root)
		if err != nil {
			return err
		}
		size, err = device.Seek(0, io.SeekEnd)
		if err = errors.Join(err, device.Close()); err != nil {
			return err
		}
		least = v.grown
	case v.Filesystem != "":
		var st unix.Statfs_t
		if err := unix.Statfs(root, &st); err != nil {
			return err
		}
		size, least = int64(st.Blocks)*st.Frsize, v.grown-v.grown/10-v.kind.overhead
	}
	if size < least {
		return fmt.Errorf("volume %s (%s) shows %d bytes, though it has grown to %d", v.Name, v.kind.name, size, v.grown)
	}
	return nil
}
