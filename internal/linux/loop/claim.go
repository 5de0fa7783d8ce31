package loop

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// firstThick is the first device number for thick images. Discards cannot be enabled again on a device, so these
	// stay clear of the low numbers that other programs are given.
	firstThick = 1000
	// maxAttempts bounds the retries when other processes take a free device first.
	maxAttempts = 1000
)

// claiming keeps this process's callers from all going for the same free device.
var claiming sync.Mutex

func nameOf(index int) string { return "loop" + strconv.Itoa(index) }

// claim configures a free device and returns it open for writing. It does not ask LOOP_CTL_GET_FREE, which
// would offer the same device for ever, even one whose discards are barred or that someone holds exclusively.
func claim(config *unix.LoopConfig, options Options) (*Device, error) {
	claiming.Lock()
	defer claiming.Unlock()
	lost := map[string]bool{}
	for {
		name, err := pick(options, lost)
		if err != nil {
			return nil, err
		}
		d, err := open(name, os.O_RDWR)
		if err == nil {
			if err = unix.IoctlLoopConfigure(d.fd(), config); err == nil {
				return d, nil
			}
			_ = d.Close()
		}
		lost[name] = true
		if taken := gone(err) || errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EINTR); !taken || len(lost) == maxAttempts {
			return nil, fmt.Errorf("configure %s: %w", name, err)
		}
	}
}

func indexOf(name string) (int, bool) {
	number, isLoop := strings.CutPrefix(name, "loop")
	index, err := strconv.Atoi(number)
	return index, isLoop && err == nil
}

// existing returns the index of each loop device, attached or not.
func existing() (indexes []int, err error) {
	entries, err := os.ReadDir(sysBlock)
	for _, entry := range entries {
		if index, ok := indexOf(entry.Name()); ok {
			indexes = append(indexes, index)
		}
	}
	return indexes, err
}

// control adds or removes a device.
func control(request uint, index int) error {
	file, err := openControl()
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return unix.IoctlSetInt(int(file.Fd()), request, index)
}

// pick names a device that suits and was free a moment ago, adding one if there is none.
func pick(options Options, lost map[string]bool) (string, error) {
	if options.Unique {
		return pickUnique()
	}
	indexes, err := existing()
	if err != nil {
		return "", err
	}
	thick, exists := options.thick(), map[int]bool{}
	for _, index := range indexes {
		name := nameOf(index)
		exists[index] = true
		if index >= firstUnique || lost[name] || retired[name] || bound(name) {
			continue
		}
		if thick && index >= firstThick || !thick && !discardsDisabled(name) {
			return name, nil
		}
	}
	index := 0
	if thick {
		index = firstThick
	}
	for ; index < firstUnique; index++ {
		if exists[index] {
			continue
		}
		switch err := control(unix.LOOP_CTL_ADD, index); {
		case err == nil:
			return nameOf(index), nil
		case !errors.Is(err, unix.EEXIST):
			return "", fmt.Errorf("add %s: %w", nameOf(index), err)
		}
	}
	return "", fmt.Errorf("all devices below %s are taken: unmount some images", nameOf(firstUnique))
}
