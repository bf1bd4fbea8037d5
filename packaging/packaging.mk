# `make deb` and `make portable` each leave one file in $(BUILD).

VERSION = $(lastword $(shell $(BUILD)/memspy --version))
MAINTAINER ?= memspy developers <memspy@localhost>

.PHONY: deb portable

deb: STAGE = $(BUILD)/deb
deb: $(BUILD)/memspy
	@tests/packages.sh deb
	rm -rf $(STAGE)
	$(MAKE) install DESTDIR=$(STAGE)/root PREFIX=/usr ZSH_FOLDER=vendor-completions
	strip $(STAGE)/root/usr/bin/memspy
	gzip -9n $(STAGE)/root/usr/share/man/*/*
	install -D -m 644 -t $(STAGE)/root/usr/share/doc/memspy README.md CHANGELOG.md docs/*.md
	install -d $(STAGE)/debian $(STAGE)/root/DEBIAN
	touch $(STAGE)/debian/control
	cd $(STAGE) && needs=$$(dpkg-shlibdeps -O root/usr/bin/memspy) && printf '%s\n' 'Package: memspy' \
		'Version: $(VERSION)' "Architecture: $$(dpkg --print-architecture)" 'Maintainer: $(MAINTAINER)' \
		"Depends: $${needs#*=}" 'Section: devel' 'Priority: optional' \
		'Description: shows who holds the memory of a running process' >root/DEBIAN/control
	dpkg-deb --root-owner-group --build $(STAGE)/root $(BUILD)

portable: NAME = memspy-$(VERSION)-$(shell uname -m)
portable: STAGE = $(BUILD)/portable/$(NAME)
portable: $(BUILD)/memspy
	rm -rf $(BUILD)/portable
	$(MAKE) install DESTDIR=$(STAGE) PREFIX=
	install -d $(STAGE)/lib $(STAGE)/libexec $(STAGE)/share/licenses
	strip -o $(STAGE)/libexec/memspy $(BUILD)/memspy
	$(CC) $(BASE_FLAGS) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -static -s packaging/launcher.c -o $(STAGE)/bin/memspy
	ldd $(BUILD)/memspy | awk '$$3 ~ /^\// {print $$3, $$1} $$1 ~ /^\// {print $$1, "memspy"}' | \
	while read -r file name; do \
		cp -L "$$file" "$(STAGE)/lib/$$name" || exit; \
		package=$$(dpkg -S "*/$${file##*/}" 2>/dev/null | sed 's/:.*//;q'); \
		[ -z "$$package" ] || cp "/usr/share/doc/$$package/copyright" "$(STAGE)/share/licenses/$$package" || true; \
	done
	tar -C $(BUILD)/portable --owner=0 --group=0 -czf $(BUILD)/$(NAME).tar.gz $(NAME)
