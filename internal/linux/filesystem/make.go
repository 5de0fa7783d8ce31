package filesystem

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A volume must mount on Linux 5.12, also after a restore on another node, whatever the tools' defaults have become.

const ext4Features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
	"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// newerXFS turns off the features that came after Linux 5.12. An older mkfs.xfs refuses even to hear of them.
var newerXFS = []struct {
	since []int // the version of xfsprogs
	args  []string
}{
	{[]int{5, 19}, []string{"-i", "nrext64=0"}},
	{[]int{6, 10}, []string{"-i", "exchange=0", "-n", "parent=0"}},
	{[]int{6, 13}, []string{"-m", "metadir=0"}},
}

// xfsCompatArgs returns the arguments for the mkfs.xfs that has printed this for -V.
func xfsCompatArgs(printed string) (args []string, err error) {
	version := make([]int, 2)
	if _, err := fmt.Sscanf(printed, "mkfs.xfs version %d.%d", &version[0], &version[1]); err != nil {
		return nil, fmt.Errorf("mkfs.xfs -V printed %q and no version: install xfsprogs", strings.TrimSpace(printed))
	}
	for _, feature := range newerXFS {
		if slices.Compare(version, feature.since) >= 0 {
			args = append(args, feature.args...)
		}
	}
	return args, nil
}

// CanMake returns an error if the type's mkfs is not installed.
func (t Type) CanMake() error {
	if _, err := exec.LookPath("mkfs." + t.Name); err != nil {
		return fmt.Errorf("mkfs.%s is not on the driver's PATH: install %s", t.Name, t.tools)
	}
	return nil
}

// Make makes a filesystem in an image or on a device, over whatever is there. A sector size of 0 is left to mkfs.
func (t Type) Make(ctx context.Context, path string, thin bool, sectorBytes int) error {
	args := slices.Clone(t.mkfsArgs)
	if !thin {
		args = append(args, t.thickArgs...)
	}
	if t.Name == "xfs" {
		printed, _ := exec.CommandContext(ctx, "mkfs.xfs", "-V").CombinedOutput()
		pins, err := xfsCompatArgs(string(printed))
		if err != nil {
			return err
		}
		args = append(args, pins...)
		if sectorBytes > 0 {
			args = append(args, "-s", "size="+strconv.Itoa(sectorBytes))
		}
	}
	return run(ctx, "mkfs."+t.Name, append(args, path)...)
}

const lostAndFound = "lost+found"

// HasLostAndFound reports whether a filesystem's root has that entry.
func HasLostAndFound(root string) bool {
	_, err := os.Lstat(filepath.Join(root, lostAndFound))
	return err == nil
}

// RemoveLostAndFound removes that directory if it is empty. Databases refuse to start in a directory that holds
// it, and e2fsck makes it again when it needs it.
func RemoveLostAndFound(root string) { _ = unix.Rmdir(filepath.Join(root, lostAndFound)) }
