package executable

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
)

// flawOf tells what is wrong with the way in which a plugin that has failed was saved, and how to fix that.
// The errors of the kernel and the shell miss these causes. It returns nothing if it finds none.
func flawOf(path string) string {
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	line, _ := bufio.NewReader(io.LimitReader(file, 512)).ReadString('\n')
	switch {
	case strings.HasPrefix(line, "\x7fELF"):
		return ""
	case strings.HasPrefix(line, "\xef\xbb\xbf"):
		return "the file begins with a byte order mark (BOM): save it as UTF-8 without one"
	case strings.HasPrefix(line, "\xff\xfe"), strings.HasPrefix(line, "\xfe\xff"):
		return "the file is in UTF-16, with a byte order mark (BOM): save it as UTF-8 without one"
	case strings.Contains(line, "\r"):
		return "the file has Windows line endings (CRLF): save it with LF, or run dos2unix on it"
	case !strings.HasPrefix(line, "#!"):
		return "the file does not begin with a #! line: make #!/bin/sh or the like its first line"
	}
	if words := strings.Fields(line[len("#!"):]); len(words) > 0 {
		if _, err := os.Stat(words[0]); os.IsNotExist(err) {
			return fmt.Sprintf("its #! line names %q, which the driver does not find: install that, or correct the line", words[0])
		}
	}
	return ""
}
