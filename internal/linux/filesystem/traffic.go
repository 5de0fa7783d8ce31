package filesystem

import (
	"fmt"
	"os"
	"path/filepath"
)

// Traffic counts the requests that a block device has completed.
type Traffic struct {
	Reads        int64 `json:"reads"`
	ReadBytes    int64 `json:"read_bytes"`
	Writes       int64 `json:"writes"`
	WrittenBytes int64 `json:"written_bytes"`
}

// Since returns what has been added to an earlier count.
func (t Traffic) Since(earlier Traffic) Traffic {
	return Traffic{
		max(t.Reads-earlier.Reads, 0), max(t.ReadBytes-earlier.ReadBytes, 0),
		max(t.Writes-earlier.Writes, 0), max(t.WrittenBytes-earlier.WrittenBytes, 0),
	}
}

// TrafficOf returns the kernel's counts for a device. They go on when a loop device passes to another file.
func TrafficOf(device uint64) (t Traffic, err error) {
	text, err := os.ReadFile(sysDevice(device) + "/stat")
	if err != nil {
		return t, err
	}
	// The kernel counts in sectors of 512 bytes, whatever the device's own are.
	var other int64
	_, err = fmt.Sscan(string(text), &t.Reads, &other, &t.ReadBytes, &other, &t.Writes, &other, &t.WrittenBytes)
	t.ReadBytes, t.WrittenBytes = t.ReadBytes*512, t.WrittenBytes*512
	return t, err
}

// DeviceName returns the kernel's name for a device, such as loop3 or dm-0.
func DeviceName(device uint64) (string, error) {
	link, err := os.Readlink(sysDevice(device))
	return filepath.Base(link), err
}
