// Package restic runs the program restic on one repository. No other package knows its flags, its output or its exit codes.
package restic

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/go-envparse"

	"github.com/hostpath-csi/hostpath-csi/internal/support/textfile"
)

// Config is what the flags that begin with --backup say.
type Config struct {
	Location     string // empty for no repository
	PasswordFile string
	EnvFile      string
	Options      []string // restic's extended options, each as KEY=VALUE
}

// Check refuses flags that are wrong, and makes their paths absolute. A missing Secret must not stop a start, so
// Check reads no file, and accepts the other flags without a repository.
func (c *Config) Check() error {
	c.Location = strings.TrimSpace(c.Location)
	switch i := slices.IndexFunc(c.Options, func(option string) bool { return !strings.Contains(option, "=") }); {
	case i >= 0:
		return fmt.Errorf("--backup-option is %q: give KEY=VALUE, as \"restic options\" lists them", c.Options[i])
	case c.Location == "":
		return nil
	case strings.Contains(c.Location, " #") || strings.Contains(c.Location, "\t#"):
		return errors.New("--backup-repository ends in a comment, which would be part of its name: put the comment on a line of its own")
	case c.PasswordFile == "":
		return errors.New("--backup-repository needs --backup-password-file: make a password with \"hostpath-csi secret\", and keep a copy of it off this node")
	}
	paths := []*string{&c.PasswordFile, &c.EnvFile}
	if dir := c.Directory(); dir != "" {
		if !filepath.IsAbs(dir) {
			here, _ := filepath.Abs(dir)
			return fmt.Errorf("--backup-repository is %q, which would be the directory %s: give an absolute path, or an address such as s3:https://HOST/BUCKET", dir, here)
		}
		c.Location, paths = dir, append(paths, &c.Location)
	}
	for _, path := range paths {
		if *path == "" {
			continue
		}
		var err error
		if *path, err = filepath.Abs(*path); err != nil {
			return err
		}
	}
	return nil
}

// Directory returns the path of a repository that is a directory of this machine, or nothing.
func (c Config) Directory() string {
	if dir, isLocal := strings.CutPrefix(c.Location, "local:"); isLocal || strings.HasPrefix(dir, "/") || !strings.Contains(dir, ":") {
		return dir
	}
	return ""
}

var credentialsInURL = regexp.MustCompile(`(://[^/@:\s]*:)[^\s]*@`)

// String returns the location without any password that is part of it.
func (c Config) String() string { return credentialsInURL.ReplaceAllString(c.Location, "$1***@") }

// mostFileBytes bounds the password file and the file of variables.
const mostFileBytes = 1 << 20

func readText(flag, path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%s cannot be read (%w): put the file there, or correct the flag", flag, err)
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, mostFileBytes+1))
	if err == nil && len(text) > mostFileBytes {
		err = errors.New("it is larger than 1 MiB")
	} else if err == nil {
		text, err = textfile.Decode(text)
	}
	if err != nil {
		return nil, fmt.Errorf("%s %s cannot be read (%w): give a small text file", flag, path, err)
	}
	return text, nil
}

// secrets are what the two files hold. They are read for each run, so that they can be changed without a restart.
type secrets struct {
	password  string
	variables map[string]string
}

// hashInValue finds what the parser would cut short, though a shell and systemd do not.
var hashInValue = regexp.MustCompile(`(?m)^[^#=\n]*=([ \t]*[^'"\s#][^'"\s]*)?#`)

func (c Config) readSecrets() (s secrets, err error) {
	password, err := readText("--backup-password-file", c.PasswordFile)
	if err != nil {
		return s, err
	}
	if s.password = strings.TrimSpace(string(password)); s.password == "" {
		return s, fmt.Errorf("--backup-password-file %s is empty: put the repository's password in it", c.PasswordFile)
	}
	if c.EnvFile == "" {
		return s, nil
	}
	text, err := readText("--backup-env-file", c.EnvFile)
	if err != nil {
		return s, err
	}
	if at := hashInValue.FindIndex(text); at != nil {
		return s, fmt.Errorf("line %d of --backup-env-file %s has a # in its value, which would begin a comment: put the value in single quotes", bytes.Count(text[:at[0]], []byte("\n"))+1, c.EnvFile)
	}
	if s.variables, err = envparse.Parse(bytes.NewReader(text)); err != nil {
		// The parser's own words may quote a part of a secret.
		place := "a line"
		if bad, is := errors.AsType[*envparse.ParseError](err); is && bad.Line > 0 {
			place = fmt.Sprint("line ", bad.Line)
		}
		return s, fmt.Errorf("%s of --backup-env-file %s is not NAME=VALUE: correct it, and put an unusual value in single quotes", place, c.EnvFile)
	}
	return s, nil
}

// ownVariables choose the repository and its password. Only the flags may do that.
var ownVariables = []string{"RESTIC_REPOSITORY", "RESTIC_REPOSITORY_FILE", "RESTIC_PASSWORD", "RESTIC_PASSWORD_FILE", "RESTIC_PASSWORD_COMMAND"}

// environment returns restic's environment. If a variable is set several times, the last value counts.
func (c Config) environment(s secrets, cacheDir string) []string {
	env := append(os.Environ(), "RESTIC_CACHE_DIR="+cacheDir, "RESTIC_PROGRESS_FPS=2")
	for _, name := range slices.Sorted(maps.Keys(s.variables)) {
		env = append(env, name+"="+s.variables[name])
	}
	env = slices.DeleteFunc(env, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(ownVariables, name)
	})
	return append(env, "RESTIC_REPOSITORY="+c.Location, "RESTIC_PASSWORD_FILE="+c.PasswordFile)
}

// shortestSecret keeps values such as "true" from being taken out of messages.
const shortestSecret = 6

// redact removes the secrets from restic's output.
func (s secrets) redact(text string) string {
	values := append(slices.Collect(maps.Values(s.variables)), s.password)
	slices.SortFunc(values, func(a, b string) int { return len(b) - len(a) })
	for _, value := range values {
		if len(value) >= shortestSecret {
			text = strings.ReplaceAll(text, value, "***")
		}
	}
	return credentialsInURL.ReplaceAllString(text, "$1***@")
}

// flags returns the flags that every run gets. restic reads the value of --option as a line of CSV.
func (c Config) flags() (flags []string) {
	for _, option := range c.Options {
		flags = append(flags, `--option="`+strings.ReplaceAll(option, `"`, `""`)+`"`)
	}
	return flags
}
