package rig

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// Set these to run the tests where there is no Go toolchain.
const (
	binaryEnv = "RIG_BINARY"
	rootEnv   = "RIG_ROOT"
)

// plainEnv passes the path of the driver built without the race detector into the sandbox, where nothing can be built.
const plainEnv = "RIG_BINARY_WITHOUT_RACE"

// Main is the body of TestMain. It builds the driver with its fault points, and then runs the tests in a sandbox.
// If the tests were built with the race detector, so is the driver.
func Main(m *testing.M) {
	info, ok := debug.ReadBuildInfo()
	run(m, ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}))
}

// MainWithoutRace is Main for tests that start the binary very often, and make one call at a time. The race detector would
// take most of their time, and have little to find.
func MainWithoutRace(m *testing.M) { run(m, false) }

func run(m *testing.M, withRace bool) {
	if Binary() == "" {
		err := build(false)
		if withRace && err == nil {
			err = errors.Join(os.Setenv(plainEnv, Binary()), build(true))
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "FAIL: build the driver:", err)
			os.Exit(1)
		}
	}
	sandbox.Main(m)
}

// Binary returns the path of the driver.
func Binary() string { return os.Getenv(binaryEnv) }

// BinaryWithoutRace returns a driver built without the race detector, for a single test that starts it very often.
func BinaryWithoutRace() string { return cmp.Or(os.Getenv(plainEnv), Binary()) }

// Source returns the path of a file of the repository.
func Source(relative string) string { return filepath.Join(os.Getenv(rootEnv), relative) }

func build(withRace bool) error {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return err
	}
	root := filepath.Dir(strings.TrimSpace(string(module)))
	binary, args := filepath.Join(root, ".cache", "rig", "hostpath-csi"), []string{"build", "-tags", "faults"}
	env := append(os.Environ(), "CGO_ENABLED=0")
	if withRace {
		binary, args, env = filepath.Join(root, ".cache", "rig", "race", "hostpath-csi"), append(args, "-race"), os.Environ()
	}
	if err := os.MkdirAll(filepath.Dir(binary), 0o755); err != nil {
		return err
	}
	// Packages are tested in parallel. The first to get this lock builds the binary, and the others find it up to date.
	lock, err := os.Open(filepath.Dir(binary))
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	cmd := exec.Command("go", append(args, "-o", binary, "./cmd/hostpath-csi")...)
	cmd.Dir, cmd.Env, cmd.Stderr = root, env, os.Stderr
	return errors.Join(cmd.Run(), os.Setenv(binaryEnv, binary), os.Setenv(rootEnv, root))
}
